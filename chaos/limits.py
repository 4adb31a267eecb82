"""Where a promise cannot hold. Each limit needs the very fault that explains the violation."""

from chaos.history import FATAL, OUTAGES

#: In seconds: how long a process leaves the journal alone after it failed to answer, and the
#: timeout of the call that failed.
BREAKER = 6


def _without_journal(history, entry):
    return bool(history.faults_between(entry["at"] - BREAKER, entry["at"], OUTAGES))


def _dropped_by_redis(history, one, steps):
    """Whether the last message of one of these steps was sent and then reached no worker.

    Celery's Redis transport pops a message and only then lists it as unacknowledged. The queue is
    first in, first out, so the pop came before any later message arrived.
    """
    for name in steps if history.on_redis else ():
        sent = one.sendings(name)
        if not sent or any(entry["at"] >= sent[-1]["since"] for entry in one.of("received", name)):
            continue
        popped_by = history.next_delivery(sent[-1]["at"])
        faults = history.faults_between(sent[-1]["since"], popped_by, (*FATAL, "restart-broker"))
        for fault in faults:
            if fault["kind"] == "long-pause":
                # A paused worker leaves what it popped in its socket, and may still get it there.
                if history.faults_between(sent[-1]["at"], fault["until"], ["restart-broker"]):
                    return True
            elif fault["kind"] != "kill-child":
                return True
    return False


def broker_lost_message(history, violation):
    """Redis handed a message to a worker that died or lost its connection before noting it."""
    one = violation.where
    if violation.rule == "on-end-missing":
        return _dropped_by_redis(history, one, ["on_end"])
    hangs = violation.rule in ("unended", "value", "errback-missing")
    stuck = one.look.get("state") in ("running", None)
    return hangs and stuck and _dropped_by_redis(history, one, one.flow.steps)


def redelivered_without_journal(history, violation):
    """The broker delivered a message again while only the journal knew that it had run."""
    if violation.rule not in ("repeat", "on-end-extra", "on-end-wrong"):
        return False
    first, *again = violation.evidence
    unseen = violation.rule != "on-end-wrong" and _without_journal(history, first)
    return bool(again) and all(
        (entry.get("redelivered") or first.get("redelivered"))
        and (unseen or _without_journal(history, entry))
        for entry in again
    )


def resent_without_journal(history, violation):
    """A handler was sent again, as nobody could note that it had been sent or that it had run."""
    calls, sent = violation.evidence, violation.where.of("sent", "on_end")
    if violation.rule != "on-end-extra" or len(sent) < len(calls):
        return False
    same = len({call["state"] for call in calls}) == 1
    return same and any(_without_journal(history, call) for call in calls)


def published_without_journal(history, violation):
    """Nobody could tell the journal how many members a group has, so its run ended too soon."""
    one = violation.where
    if violation.rule not in ("on-end-wrong", "on-end-extra") or len(one.flow.firsts) < 2:
        return False
    if not any(_without_journal(history, entry) for entry in one.of("accepted")):
        return False
    # The journal hears of a member only when the member starts, or soon after the outage.
    ended = one.of("on_end")[0]["at"]
    catching_up = history.faults_between(ended - 2 * BREAKER, ended, OUTAGES)
    starts = [start for name in one.flow.firsts for start in one.of("start", name)[:1]]
    return any(
        start["at"] > ended - 1 or (catching_up and _without_journal(history, start))
        for start in starts
    )


def handler_killed(history, violation):
    """The process that ran an errback or a handler died before that could be recorded."""
    if violation.rule not in ("errback-extra", "on-end-extra") or len(violation.evidence) < 2:
        return False
    return all(history.struck(call, within=1) for call in violation.evidence[:-1])


LIMITS = {
    limit.__name__.replace("_", "-"): limit
    for limit in (
        broker_lost_message,
        redelivered_without_journal,
        resent_without_journal,
        published_without_journal,
        handler_killed,
    )
}


def limit_of(history, violation):
    return next((name for name, explains in LIMITS.items() if explains(history, violation)), None)
