"""What a pruned run leaves behind, so that a late copy of one of its messages is still refused.

Any acknowledgement can be lost unseen, so every step that has ended is remembered until the
broker would have brought its message back. Most runs are kept for longer, and leave nothing. A
step that was ended from outside left its message with a worker or in a queue, where it can stay
for much longer.
"""

from collections.abc import Collection, Iterator

from failwell.actions.site import Site
from failwell.journal.store import Store, Tombstone, key
from failwell.model import records
from failwell.model.message import moment
from failwell.model.records import Record
from failwell.model.ticket import Ticket

#: In seconds: kombu's default on Redis, and twice RabbitMQ's consumer timeout.
VISIBILITY_TIMEOUT = 3600.0


def redelivery_window(site: Site) -> int:
    """In milliseconds: by when a message that nobody has acknowledged has come back."""
    conf = site.app.conf
    given = (conf.broker_transport_options or {}).get("visibility_timeout")
    timeout = float(given) if isinstance(given, int | float) else 0.0
    return int(2000 * min(max(timeout, VISIBILITY_TIMEOUT), 1e9))


class Mourning:
    def __init__(self, site: Site, settled: bool = True) -> None:
        """``settled`` is false while the broker may be catching up on a time with no workers."""
        self.brief = redelivery_window(site)
        self.long = max(self.brief, int(site.settings.keep_silent_for * 1000))
        self.settled = settled

    def __call__(self, record: Record, only: Collection[str] | None = None) -> Iterator[Tombstone]:
        """``only`` names the tokens that go, where the run stays."""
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
        for name in record.tokens if only is None else only:
            token = record.tokens[name]
            until = untils.get(name) or (long if token.deaths else brief)
            # A turn that is open, or that the broker may rightly bring back, is not over.
            turn = token.turn - (token.status != records.CLOSED)
            if turn >= 0 and until > record.now:
                yield Tombstone(run, name, turn, until)
                if '"queue"' in record.fields.get(records.row_name(name, turn), ""):
                    row = record.get(records.row_name(name, turn))
                    if "queue" in row and row.get("start"):
                        for mark in (_ran(name, ""), _ran(name, row["queue"])):
                            yield Tombstone(run, mark, turn, until)


def _latest_eta(record: Record, token: str) -> int:
    rows = (record.get(records.row_name(token, slot)) for slot in range(records.ATTEMPTS))
    return max(int(1000 * (moment(row.get("eta")) or 0)) for row in rows)


def _ran(token: str, queue: object) -> str:
    return key(f"{token}@{queue}")


def is_another_queues_copy(store: Store, ticket: Ticket, queue: str, redelivered: bool) -> bool:
    """For a message that a tombstone has refused, and that may have been put on several queues."""
    anywhere, here = _ran(ticket.token, ""), _ran(ticket.token, queue)
    fence = records.FENCE + ticket.sender
    found = store.buried(ticket.run, [anywhere, here, fence])
    # An older worker does not say which queue its copy came from.
    return found.isdisjoint([here, fence]) and (anywhere in found or not redelivered)
