"""The bank's side of the sync: it drops a JSON file for each account into a folder."""

import json

from django.conf import settings


class AccessRevoked(Exception):
    """The owner has withdrawn consent. That is no fault, so the settings make it a stop."""


def payments(account):
    feed = json.loads((settings.BANK_FEEDS / f"{account}.json").read_text())
    if feed.get("revoked"):
        raise AccessRevoked(f"the owner of {account} revoked our access")
    return feed["payments"]
