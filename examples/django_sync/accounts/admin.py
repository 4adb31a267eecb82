from django.contrib import admin

from accounts.models import Account
from accounts.tasks import sync_account


@admin.register(Account)
class AccountAdmin(admin.ModelAdmin):
    list_display = ("name", "owner", "status")

    def save_model(self, request, obj, form, change):
        super().save_model(request, obj, form, change)
        # The admin saves in a transaction, and a worker cannot see the row before it commits.
        sync_account.delay_on_commit(obj.pk)
