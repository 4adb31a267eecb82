from django.conf import settings
from django.db import models


class Account(models.Model):
    name = models.SlugField(unique=True)
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="accounts")
    summary = models.JSONField(default=dict, editable=False)
    #: How the last sync ended.
    status = models.TextField(default="never synced", editable=False)

    def __str__(self):
        return self.name


class Digest(models.Model):
    """Records that a user was sent one."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="digests")
    sent = models.DateTimeField(auto_now_add=True)

    def __str__(self):
        return f"{self.user} at {self.sent}"
