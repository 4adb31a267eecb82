"""The banks and the ledger that the job talks to.

Their state is in files, so that the demo can break them under a worker in another process, and
can see what the tasks really did without asking failwell.
"""

import json
from collections import Counter
from pathlib import Path

LEDGER, COURIER = "the ledger", "the courier"


class Unavailable(Exception):
    pass


class AccessRevoked(Exception):
    pass


def bank_of(account: int) -> str:
    return "South Bank" if account % 10 == 3 else "North Bank"


def payments_of(account: int) -> list[int]:
    return [account % 7 * 10 + 5, account % 5 * 20 + 10]


class World:
    def __init__(self, folder: Path) -> None:
        self._troubles = folder / "troubles"
        self._troubles.mkdir(exist_ok=True)
        self._diary = folder / "diary"
        self._diary.touch()
        self._read = 0

    # For the tasks

    def download(self, account: int) -> list[int]:
        self.note("download", account)
        if (self._troubles / str(account)).exists():
            raise AccessRevoked("the owner withdrew consent")
        self._reach(bank_of(account))
        return payments_of(account)

    def book(self, payments: list[int]) -> int:
        self._reach(LEDGER)
        self.note("book", sum(payments))
        return sum(payments)

    def charge(self, order: int) -> str:
        self.note("charge", payment := f"payment-{order}")
        return payment

    def ship(self, payment: str) -> None:
        self._reach(COURIER)
        self.note("ship", payment)

    def note(self, event: str, detail: int | str) -> None:
        with self._diary.open("a") as diary:
            diary.write(json.dumps([event, detail]) + "\n")

    def _reach(self, service: str) -> None:
        if (self._troubles / service).exists():
            raise Unavailable(f"{service} does not answer")

    # For the demo

    def take_down(self, service: str) -> None:
        (self._troubles / service).touch()

    def revoke(self, *accounts: int) -> None:
        for account in accounts:
            (self._troubles / str(account)).touch()

    def mend(self) -> None:
        for trouble in self._troubles.iterdir():
            trouble.unlink()

    def news(self) -> Counter[tuple[str, int | str]]:
        """What the tasks have done since the last call."""
        lines = self._diary.read_text().splitlines()
        fresh, self._read = lines[self._read :], len(lines)
        return Counter((event, detail) for event, detail in map(json.loads, fresh))
