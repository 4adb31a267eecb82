"""Loops that write a row for each item, with the transaction in each place that it can be."""

from contextlib import nullcontext, suppress

from celery import group, shared_task
from django.db import IntegrityError, transaction
from django.db.backends.signals import connection_created
from django.dispatch import receiver

import failwell
from apps.django_results.models import Note
from lab.diary import Diary


@receiver(connection_created)
def label(connection, **_):
    """Tells Django's connections from the journal's."""
    if connection.vendor == "postgresql":
        connection.cursor().execute("SET application_name = 'django'")


@shared_task(name="lab.write_notes")
def write_notes(*, case, folder, around, fault):
    diary = Diary(folder)
    fault = None if diary.is_set(case, "mended") else fault

    def atomic(place):
        return transaction.atomic() if place in around else nullcontext()

    with atomic("loop"):
        for item in failwell.each("abc", checkpoint=True, max_failures=3):
            with atomic("with"), item as key, atomic("body"):
                diary.write(case, "item", name=key)
                Note.objects.create(case=case, text=key)
                if (key, fault) == ("b", "item"):
                    raise ValueError("b is bad")
                if (key, fault) == ("b", "query"):
                    Note.objects.create(case=case, text=None)
                if (key, fault) == ("b", "set_rollback"):
                    transaction.set_rollback(True)
                if (key, fault) == ("b", "stop"):
                    raise failwell.Stop("b is not wanted")
                if fault == "after" and around == "body":
                    # A savepoint that the item gets over is not the item's transaction.
                    with suppress(IntegrityError), transaction.atomic():
                        Note.objects.create(case=case, text=None)
        if fault == "after":
            raise ValueError("it broke after the loop")
    if fault in ("set_rollback", "stop"):
        raise ValueError("it broke after the transaction")


@shared_task(name="lab.send_and_roll_back", bind=True)
def send_and_roll_back(self, *, case):
    with transaction.atomic():
        Note.objects.create(case=case, text="rolled back")
        step = self.app.tasks["lab.step"]
        sent = group(step.s(case=case, name=name) for name in "ab").delay()
        transaction.set_rollback(True)
    return sent.id


@shared_task(name="lab.retry_in_a_transaction", bind=True)
def retry_in_a_transaction(self):
    with transaction.atomic():
        raise self.retry(exc=ValueError("locked"), countdown=3600)
