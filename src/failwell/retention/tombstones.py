"""What a pruned run leaves behind, so that a delayed copy of one of its messages is still refused.

Any acknowledgement can be lost unseen, so every step that has ended is remembered until the
broker would have brought its message back. Most runs are kept for longer, and leave nothing. A
step that was ended from outside left its message with a worker or in a queue, where it can stay
for much longer.
"""

from collections.abc import Collection, Iterator

from failwell.adapters.brokers import visibility_timeout
from failwell.context import AppContext
from failwell.core import records
from failwell.core.message import moment
from failwell.core.records import Record
from failwell.core.ticket import Ticket
from failwell.retention import keys
from failwell.store.interface import Remains, Store, Tombstone, key


def redelivery_window(context: AppContext) -> int:
    """In milliseconds: by when a message that nobody has acknowledged has come back."""
    return int(2000 * min(visibility_timeout(context.app), 1e9))


class TombstoneMaker:
    def __init__(self, context: AppContext, settled: bool = True) -> None:
        """``settled`` is false while the broker may be catching up on a time with no workers."""
        self.brief = redelivery_window(context)
        self.long = max(self.brief, int(context.settings.keep_silent_for * 1000))
        self.settled = settled

    def __call__(self, record: Record, only: Collection[str] | None = None) -> Iterator[Remains]:
        """``only`` names the steps that go, where the run stays."""
        if only is None:
            yield from keys.left_by(record)
        run, ended = record.head.id, record.head.updated
        brief, long = (ended if self.settled else record.now) + self.brief, ended + self.long
        untils: dict[str, int] = {}
        for name in record.fields:
            if name.startswith(records.FENCE):
                fenced = name.split(":")[1]
                if only is None or fenced in only:
                    untils[fenced] = until = max(ended, _latest_eta(record, fenced)) + self.long
                    if until > record.now:
                        yield Tombstone(run, name, 0, until)
        for name in record.step_states if only is None else only:
            step_state = record.step_states[name]
            is_doubtful = step_state.deaths or record.head.state == records.ERASED
            until = untils.get(name) or (long if is_doubtful else brief)
            # An attempt that is open, or that the broker may rightly bring back, is not over.
            over = step_state.status == records.CLOSED or (record.cancelled and not step_state.open)
            attempt_number = step_state.attempt_number - (not over)
            if attempt_number >= 0 and until > record.now:
                yield Tombstone(run, name, attempt_number, until)
                if '"queue"' in record.fields.get(records.attempt_field(name, attempt_number), ""):
                    attempt = record.attempt(name, attempt_number)
                    if attempt.queue and attempt.start:
                        for mark in (_ran(name, ""), _ran(name, attempt.queue)):
                            yield Tombstone(run, mark, attempt_number, until)


def _latest_eta(record: Record, step_key: str) -> int:
    attempts = (record.attempt(step_key, number) for number in range(records.KEPT_ATTEMPTS))
    return max(int(1000 * (moment(attempt.eta) or 0)) for attempt in attempts)


def _ran(step_key: str, queue: object) -> str:
    return key(f"{step_key}@{queue}")


def is_another_queues_copy(store: Store, ticket: Ticket, queue: str, redelivered: bool) -> bool:
    """For a message that a tombstone has refused, and that may have been put on several queues."""
    anywhere, here = _ran(ticket.step_key, ""), _ran(ticket.step_key, queue)
    fence = records.FENCE + ticket.sender
    found = store.tombstoned(ticket.run, [anywhere, here, fence])
    # An older worker does not say which queue its copy came from.
    return found.isdisjoint([here, fence]) and (anywhere in found or not redelivered)
