"""Run with `python manage.py test`. They need no broker and no worker process."""

from unittest import mock

from config.celery import app
from django.contrib.auth.models import User
from django.core import mail
from django.test import TestCase

import failwell
from accounts import tasks
from accounts.models import Account, Digest
from failwell.testing import Worker


class WorkerTestCase(TestCase):
    def setUp(self):
        self.worker = Worker(app).__enter__()
        self.addCleanup(self.worker.__exit__)
        self.account = self.add_account("ada")

    def add_account(self, name, email=True):
        owner = User.objects.create(username=name, email=f"{name}@example.com" if email else "")
        return Account.objects.create(name=name, owner=owner)

    def status(self, account):
        account.refresh_from_db()
        return account.status


class SyncTests(WorkerTestCase):
    def test_a_sync_saves_the_summary_and_tells_the_owner(self):
        tasks.start_sync(self.account.pk).get()
        self.assertEqual(self.status(self.account), "succeeded")
        self.assertEqual(self.account.summary["categories"], {"food": 1650, "books": 2400})
        self.assertEqual([message.body for message in mail.outbox], ["You spent 4050 cents."])

    def test_revoked_access_is_a_stop(self):
        account = self.add_account("bob")
        with self.assertLogs("failwell", "WARNING"), self.assertRaises(failwell.Stopped):
            tasks.start_sync(account.pk).get()
        self.assertIn("stopped", self.status(account))
        self.assertEqual(mail.outbox, [])

    def test_a_flaky_bank_is_tried_again(self):
        with mock.patch("accounts.bank.payments", side_effect=[ConnectionError, []]) as payments:
            tasks.start_sync(self.account.pk).get()
        self.assertEqual(payments.call_count, 2)
        self.assertEqual(self.status(self.account), "succeeded")

    def test_a_lost_merge_resumes_without_fetching_again(self):
        self.worker.lose(tasks.merge)
        result = tasks.start_sync(self.account.pk)
        with self.assertLogs("failwell", "ERROR"):
            self.worker.drain()
        self.assertEqual(failwell.report(result).cause.state, "lost")
        failwell.resume(result, rerun_lost=True).get()
        self.assertEqual(self.status(self.account), "succeeded")
        self.assertEqual(self.worker.ran.count(tasks.fetch.name), 1)

    def test_saving_in_the_admin_syncs_after_the_commit(self):
        self.client.force_login(User.objects.create_superuser("staff"))
        form = {"name": "ada", "owner": self.account.owner_id}
        with self.captureOnCommitCallbacks(execute=True):
            self.client.post(f"/admin/accounts/account/{self.account.pk}/change/", form)
            self.worker.drain()
            self.assertEqual(self.worker.ran, [])
        self.worker.drain()
        self.assertEqual(self.status(self.account), "succeeded")


class DigestTests(WorkerTestCase):
    def test_a_bad_user_is_rolled_back_and_resumed_alone(self):
        cy = self.add_account("cy", email=False).owner
        self.add_account("di")
        with self.assertLogs("failwell", "ERROR"):
            result = tasks.send_digests.delay()
            self.assertEqual(result.get(), 2)
        self.assertEqual(failwell.report(result).state, "partial")
        self.assertFalse(cy.digests.exists())

        User.objects.filter(pk=cy.pk).update(email="cy@example.com")
        failwell.resume(result)
        self.worker.drain()
        self.assertEqual(failwell.report(result).state, "succeeded")
        self.assertEqual(Digest.objects.count(), 3)
        self.assertEqual([one.to[0].split("@")[0] for one in mail.outbox], ["ada", "di", "cy"])
