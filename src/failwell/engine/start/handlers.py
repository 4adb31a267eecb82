"""The sender of an ``on_end`` handler, whose run must stall if the broker loses its message."""

from failwell.context import AppContext
from failwell.core.attempts import AttemptRecord
from failwell.core.step import Start
from failwell.core.ticket import Ticket, digest
from failwell.engine.sending import Children, Outgoing, Sender, now
from failwell.store.interface import TASK, Store, key


class HandlerSender(Sender):
    def __init__(self, context: AppContext, parent: str, seed: tuple[object, ...]) -> None:
        super().__init__(context, parent, seed)
        self._start: Start | None = None

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        """Not for a handler that is a group, which has a publisher of its own."""
        context, children, run = self.context, Children(self.context, ticket), ticket.run
        children.add(ticket, message)
        stand_in = AttemptRecord(
            id=run, task="failwell.start", state="succeeded", is_publisher=True, end=now()
        )
        self._start = Start(
            *(run, digest("sender", run), 0, context.temporary_owner(), stand_in.dump()),
            fields={"parent": self.parent},
            blobs=children.messages,
            ids=children.ids,
            tags=[key(TASK + message.task)],
            lease=context.lease,
            children=children.records,
            task=key(message.task),
        )

    def record(self, store: Store) -> None:
        """Changes nothing if a worker has been quicker."""
        if self._start and self._start.children:
            store.close(self._start)

    def has_arrived(self, store: Store) -> bool:
        """A group has its run as soon as its sending begins, which proves nothing."""
        run = store.load(self.new_run().run)
        senders = (one for one in run.attempts.values() if one.is_publisher) if run else ()
        return bool(run) and all(one.task == "failwell.start" for one in senders)
