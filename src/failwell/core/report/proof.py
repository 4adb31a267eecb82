"""Whether a run's record shows all that was sent, so that its tokens can speak for the run."""

from failwell.core import records
from failwell.core.canvas import join_id
from failwell.core.records import Record
from failwell.core.report.assemble import Assembly
from failwell.core.ticket import digest


def misses_a_sender(record: Record) -> bool:
    """Such a sender may have sent more than the journal has seen."""
    for row in record.each(records.ATTEMPT).values():
        sender = str(row.get("sender", "")).partition(":")[0]
        if (sender and sender not in record.step_states) or (
            row.get("publisher") and row.get("gap")
        ):
            return True
    return False


def is_complete(record: Record) -> bool:
    """Whether a step that has no token has not been sent."""
    return record.finish_by != records.SWEEP and not misses_a_sender(record)


def misses_a_failure(record: Record) -> bool:
    """For a run in which no step has gone wrong. Only a chord that has failed saves its join."""
    return any(name.startswith(records.JOIN) for name in record.blobs) and misses_a_sender(record)


def may_miss_members(record: Record, assembly: Assembly) -> bool:
    """A chain's last step shows that all went well, and so does a chord's body. A group's member
    says nothing of the others.
    """
    if not misses_a_sender(record):
        return False
    rows = record.each(records.ATTEMPT).values()
    chords = {str(row["seat"]) for row in rows if "seat" in row}
    started = {row.get("join") for row in rows}
    known = assembly.graph.tasks
    if any(digest(group) not in started and join_id(group) not in known for group in chords):
        return True
    # Celery also gives a chord's body the id of its header.
    groups = {str(row["group"]) for row in rows if "group" in row} - chords
    return any(join_id(group) not in known for group in groups)
