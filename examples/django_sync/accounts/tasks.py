from collections import Counter

from celery import group, shared_task
from django.contrib.auth import get_user_model
from django.core.mail import send_mail
from django.db import transaction

import failwell
from accounts import bank
from accounts.models import Account, Digest


@shared_task
def sync_all():
    """Each account gets a run of its own, so that one bad feed costs one account."""
    return {account.name: start_sync(account.pk).id for account in Account.objects.order_by("pk")}


@shared_task
def sync_account(account_id):
    return start_sync(account_id).id


def start_sync(account_id):
    workflow = (
        fetch.s(account_id)
        | group(total.s(), by_category.s())
        | merge.s(account_id)
        | notify.si(account_id)
    )
    return failwell.on_end(workflow, record_status.s(account_id)).delay()


@shared_task(autoretry_for=(ConnectionError,), max_retries=3, retry_backoff=60)
def fetch(account_id):
    return bank.payments(Account.objects.get(pk=account_id).name)


@shared_task
def total(payments):
    return {"total": sum(payment["cents"] for payment in payments)}


@shared_task
def by_category(payments):
    cents = Counter()
    for payment in payments:
        cents[payment["category"]] += payment["cents"]
    return {"categories": cents}


@shared_task
def merge(parts, account_id):
    summary = {name: value for part in parts for name, value in part.items()}
    Account.objects.filter(pk=account_id).update(summary=summary)


@shared_task
def notify(account_id):
    account = Account.objects.get(pk=account_id)
    text = f"You spent {account.summary['total']} cents."
    send_mail(f"{account} is up to date", text, None, [account.owner.email])


@shared_task
def record_status(run, account_id):
    status = run["state"] + (f": {run['cause']['message']}" if run["cause"] else "")
    Account.objects.filter(pk=account_id).update(status=status)


@shared_task
def send_digests():
    users = failwell.each(get_user_model().objects.order_by("pk"), checkpoint=True)
    for item in users:
        # In this order, so that a failure rolls the transaction back before the item catches it.
        with item as user, transaction.atomic():
            send_digest(user)
    return users.succeeded


def send_digest(user):
    lines = [f"{account}: {account.status}" for account in user.accounts.all()]
    if not lines:
        raise failwell.Stop(f"{user} has no accounts", level="info")
    Digest.objects.create(user=user)
    if not send_mail("Your accounts", "\n".join(lines), None, [user.email]):
        raise ValueError(f"{user} has no email address")
