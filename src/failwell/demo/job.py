"""The job: ordinary Celery tasks that sync bank accounts into a ledger."""

from collections.abc import Callable

from celery import Celery, Task, chord
from celery.app.task import Context
from celery.canvas import Signature

from failwell.core.marks import undoable
from failwell.demo.world import AccessRevoked, World
from failwell.loops.loop import each


class Job:
    def __init__(self, app: Celery, world: World) -> None:
        def task(function: Callable[..., object]) -> Task:
            return app.task(function, name=function.__name__, stop_on=AccessRevoked, shared=False)

        def fetch(account: int) -> list[int]:
            return world.download(account)

        def store(payments: list[int]) -> int:
            return world.book(payments)

        def notify(total: int) -> str:
            world.note("notify", total)
            return f"synced ${total}"

        def add_up(accounts: list[list[int]]) -> int:
            return sum(map(sum, accounts))

        def sync_all(first: int, last: int) -> int:
            loop = each(range(first, last + 1), checkpoint=True)
            for item in loop:
                with item as account:
                    world.book(world.download(account))
            return loop.succeeded

        def charge(order: int) -> str:
            return world.charge(order)

        def refund(payment: str) -> None:
            world.note("refund", payment)

        def ship(payment: str) -> None:
            world.ship(payment)

        def alert(request: Context, error: Exception, traceback: str) -> None:
            world.note("alert", f"{request.task} failed: {error}")

        self.fetch, self.store, self.notify = task(fetch), task(store), task(notify)
        self.add_up, self.sync_all, self.alert = task(add_up), task(sync_all), task(alert)
        self.charge, self.refund, self.ship = task(charge), task(refund), task(ship)

    def sync(self, account: int) -> Signature:
        return (self.fetch.s(account) | self.store.s() | self.notify.s()).on_error(self.alert.s())

    def order(self, number: int) -> Signature:
        return undoable(self.charge.s(number), undo=self.refund.s()) | self.ship.s()

    def statement(self, accounts: list[int]) -> Signature:
        return chord([self.fetch.s(account) for account in accounts], self.add_up.s())
