"""How the command line and the dashboard tell of a batch."""

from typing import NamedTuple

from failwell.core.report import phrases
from failwell.operate.batch import record
from failwell.operate.batch.record import Batch
from failwell.operate.bulk import GOES_ON, PAST


class Count(NamedTuple):
    mark: str
    label: str
    runs: int


def labels(batch: Batch) -> dict[str, str]:
    """By mark, in the order that they are told."""
    is_cancel = batch.verb == "cancel"
    return {
        record.DONE: "succeeded" if batch.verb == "resume" else PAST[batch.verb],
        record.FAILED: "failed again" if batch.verb == "resume" else "failed",
        record.RUNNING: "still running",
        record.STALLED: "stalled",
        record.OTHER: "ended before the cancel could act" if is_cancel else "ended another way",
        record.GONE: "ended and pruned unseen",
        record.REFUSED: "refused",
        record.SKIPPED: f"had nothing to {batch.verb}",
        record.UNCONFIRMED: "unconfirmed",
        record.LEFT: "to go" if batch.is_acting else "left as they were",
    }


def counts(batch: Batch) -> list[Count]:
    """With the zeros that a reader looks for."""
    always = [record.DONE]
    if batch.verb in GOES_ON:
        always += [record.FAILED] * (batch.verb != "cancel") + [record.RUNNING] * (not batch.ended)
    found = (Count(mark, label, batch.count(mark)) for mark, label in labels(batch).items())
    return [one for one in found if one.runs or one.mark in always]


def tally(batch: Batch) -> str:
    return ", ".join(f"{one.runs:,} {one.label}" for one in counts(batch))


def rate(per_second: float) -> str:
    units = ((1, "a second"), (60, "a minute"), (3600, "an hour"))
    seconds, unit = next((one for one in units if per_second * one[0] > 0.999), units[-1])
    number = per_second * seconds
    return f"{number:,.0f} {unit}" if number >= 100 else f"{number:.3g} {unit}"


def pace(batch: Batch) -> str:
    """The rate that it has kept, and its limit."""
    acted, seconds = batch.count(*record.ACTED), (batch.acted - batch.began) / 1000
    limit = f"at most {rate(batch.rate)}" if batch.rate else "no limit"
    return f"{rate((acted - 1) / seconds)} ({limit})" if acted > 1 and seconds > 0 else limit


def title(batch: Batch) -> str:
    return f"{batch.verb.capitalize().replace(' ', '-')} of {phrases.count(batch.total, 'run')}"


def under_way(batch: Batch) -> str:
    limit = f", at most {rate(batch.rate)}" if batch.rate else ""
    return (
        f"A {batch.verb.replace(' ', '-')} of this cause by {batch.by} is under way{limit}, with "
        f"{phrases.count(batch.count(record.LEFT), 'run')} to go."
    )
