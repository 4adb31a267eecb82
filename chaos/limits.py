"""Where a promise cannot hold. Each limit needs the very fault that explains the violation."""

import math

from celery import states

from chaos.history import FATAL, PAUSES, REDELIVERING


def _without_journal(history, entry):
    return bool(history.outages_at(entry))


def _unknown_at(history, entry, moment):
    """Whether an outage still kept an entry from the journal."""
    return moment <= history.unrecorded_until(entry)


def _unstoppable(history, runs):
    """Whether each further run began without a journal, or before that had heard of any other."""
    return all(
        _without_journal(history, run)
        or all(_unknown_at(history, other, run["at"]) for other in runs[:count])
        for count, run in enumerate(runs[1:], 1)
    )


def _dropped_by_redis(history, one, steps):
    """Whether the last message of one of these steps was sent and then reached no worker.

    Celery's Redis transport pops a message and only then lists it as unacknowledged. The queue is
    first in, first out, so the pop came before any later message arrived. The message may then
    wait a moment in the socket of a busy worker.
    """
    kinds = (*FATAL, "mid-pause", "restart-broker")
    for name in steps if history.on_redis else ():
        sent = one.sendings(name)
        if not sent or any(entry["at"] >= sent[-1]["since"] for entry in one.of("received", name)):
            continue
        popped_by = history.next_delivery(sent[-1]["at"]) + 1
        faults = history.faults_between(sent[-1]["since"], popped_by, kinds)
        for fault in faults:
            if fault["kind"] in PAUSES:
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
    if violation.rule not in ("unended", "value", "errback-missing"):
        return False
    flow = one.flow
    dropped = [name for name in flow.steps if _dropped_by_redis(history, one, [name])]
    waiting = flow.branch(*dropped)
    if not dropped or one.look.get("state") not in ("running", None):
        return False
    if violation.rule == "errback-missing":
        # Only a chord's errback waits for other steps: for the rest of its header.
        return bool(violation.steps) and all(
            any(
                lost not in flow.branch(name) and flow.branch(lost) & flow.branch(name)
                for lost in dropped
            )
            for name in violation.steps
        )
    answers = zip(flow.finals, one.look["answers"], strict=False)
    return all(name in waiting for name, answer in answers if answer not in states.READY_STATES)


def redelivered_without_journal(history, violation):
    """The broker delivered a message again while only the journal knew that it had run."""
    if violation.rule not in ("repeat", "on-end-extra", "on-end-wrong"):
        return False
    runs = violation.evidence
    if violation.rule == "on-end-wrong":
        # Each step that started after the handler must be such a copy.
        copies = [violation.where.copies(late) for late in runs[1:]]
        return bool(copies) and all(_redelivered(history, some) for some in copies)
    return _redelivered(history, runs)


def _redelivered(history, runs):
    unmarked = sum(not run.get("redelivered") for run in runs)
    return _alike(runs) and unmarked <= 1 and _unstoppable(history, runs)


def _alike(runs):
    attempts = {(run["event"], run.get("retries"), run.get("state")) for run in runs}
    return len(runs) > 1 and len(attempts) == 1


def resent_without_journal(history, violation):
    """A message was sent again, and only the journal knew that it had run."""
    one, runs = violation.where, violation.evidence
    if violation.rule == "on-end-wrong" and len(runs) > 1:
        # Each step that started after the handler must be such a copy.
        return all(_resent(history, one, one.copies(late)) for late in runs[1:])
    return violation.rule in ("repeat", "on-end-extra") and _resent(history, one, runs)


def _resent(history, one, runs):
    sent = one.sendings(runs[0].get("step", "on_end"))
    # A sender that is struck just after a publish writes no entry for it, and is repeated.
    step = one.flow.steps.get(runs[0].get("step"))
    ends = [end for end in one.of("end") if not step or end["step"] in (step.name, *step.after)]
    unwritten = any(history.struck(end, within=1) for end in ends) or (
        all(entry["since"] > runs[0]["at"] for entry in sent)
        and history.faults_between(one.entries[0]["at"], runs[0]["at"], (*FATAL, "restart-broker"))
    )
    # A handler gets a new id with each sending, also with one that seemed to have failed.
    ids = {entry["id"] for entry in one.of("received", "on_end") if "step" not in runs[0]}
    # Each retry is a message too.
    enough = max(len(sent) + bool(unwritten), len(ids)) >= len(runs) + runs[0].get("retries", 0)
    return enough and _alike(runs) and _unstoppable(history, runs)


def _first_ending(one):
    return min(
        entry.get("since", entry["at"]) for entry in one.sendings("on_end") + one.of("on_end")
    )


def allowed_without_journal(history, violation):
    """An allowed failure went unrecorded, and in the result backend it looks like a success."""
    one = violation.where
    if violation.rule not in ("on-end-wrong", "on-end-extra"):
        return False
    told = [call["state"] for call in one.of("on_end")]
    allowed = [end for end in one.of("end") if end["outcome"] == "allowed"]
    unseen = bool(allowed) and all(_unknown_at(history, end, _first_ending(one)) for end in allowed)
    return unseen and told in (["succeeded"], ["succeeded", "partial"])


def killed_while_sending(history, violation):
    """A step died half-way through sending a group: it is lost, but some members were out."""
    if violation.rule != "order" or len(violation.evidence) != 2:
        return False
    one, (end, start) = violation.where, violation.evidence
    members = [step for step in one.flow.steps.values() if end["step"] in step.after]
    in_time = all(start["at"] < call["at"] for call in one.of("on_end"))
    return len(members) > 1 and in_time and history.struck(end, within=1)


def unfenced_without_journal(history, violation):
    """A step was declared lost, but had sent its successor, and no journal could refuse that."""
    one = violation.where
    # The fence comes before either of these.
    given_up = min((call["at"] for call in one.of("errback") + one.of("on_end")), default=math.inf)
    slipped = [
        start
        for name in one.lost
        for end in one.of("end", name)
        if end["outcome"] == "ok"
        for start in one.of("start")
        if name in one.flow.steps[start["step"]].after
        if _without_journal(history, start)
        or (
            _without_journal(history, end)
            and history.struck(end, within=1)
            and start["at"] < given_up + 1
        )
    ]
    if violation.rule == "order":
        # Its evidence is the lost step's ends, and then the start.
        return len(violation.evidence) > 1 and violation.evidence[-1] in slipped
    if violation.rule != "on-end-wrong" or len(violation.evidence) < 2:
        return False
    let_in = {start["step"] for start in slipped}
    for start in one.of("start"):
        if not let_in.isdisjoint(one.flow.steps[start["step"]].after):
            let_in.add(start["step"])
    return all(late["step"] in let_in for late in violation.evidence[1:])


def _lost_members(one):
    joins = [step.after for step in one.flow.steps.values() if len(step.after) > 1]
    return [name for name in one.lost if any(name in members for members in joins)]


def handler_killed(history, violation):
    """The process that ran an errback or a handler died or stalled before that was recorded."""
    if violation.rule not in ("errback-extra", "on-end-extra") or len(violation.evidence) < 2:
        return False
    # One that was paused just before its call makes that call last, when it wakes.
    unharmed = [
        call
        for call in violation.evidence
        if not (history.struck(call, within=1) or history.pauses_before(call))
    ]
    return len(unharmed) <= 1


def handler_redelivered(history, violation):
    """The handler uses ``acks_late``, and the broker delivered it again while it was running."""
    if violation.rule != "on-end-extra":
        return False
    one, calls = violation.where, violation.evidence
    unasked = [call for call in calls if not call["redelivered"]]
    one_message = len(one.sendings("on_end")) <= 1 and len({call["state"] for call in calls}) == 1
    since = (one.sendings("on_end") or one.entries)[0]["at"]
    return (
        one_message
        and len(unasked) <= 1
        and calls[-1]["at"] - calls[0]["at"] < 1
        and bool(history.faults_between(since, calls[-1]["at"], REDELIVERING))
    )


def killed_before_replay(history, violation):
    """A step ended in an outage, and its worker was struck before it could tell the journal.

    The step is declared lost, with its errback once more. If it had already ended a chord, that
    stays as the step left it.
    """
    one, calls = violation.where, violation.evidence
    if violation.rule == "errback-extra":
        return len(calls) > 1 and all(_never_replayed(history, call) for call in calls[:-1])
    if violation.rule == "lost-alive":
        names = [start["step"] for start in violation.evidence]
    elif violation.rule == "errback-missing" or (violation.rule == "value" and _refused(one)):
        names = [name for name in _lost_members(one) if _ended_a_chord(one, name)]
    else:
        return False
    return any(_never_replayed(history, end) for name in names for end in one.of("end", name)[-1:])


def _never_replayed(history, entry):
    until = history.unrecorded_until(entry)
    return any(
        fault["worker"] == entry["worker"] and fault["kind"] != "kill-child"
        for fault in (history.faults_between(entry["at"], until, FATAL) if until else ())
    )


def _refused(one):
    return any("CannotResume" in entry["error"] for entry in one.of("not-resumed"))


def _ended_a_chord(one, name):
    """Whether no other member of its header ended more than a second after it."""
    fellows = {
        each for step in one.flow.steps.values() if name in step.after for each in step.after
    }
    ends = [end for end in one.of("end") if end["step"] in fellows]
    return any(end["step"] == name and end["at"] > ends[-1]["at"] - 1 for end in ends)


LIMITS = {
    limit.__name__.replace("_", "-"): limit
    for limit in (
        broker_lost_message,
        redelivered_without_journal,
        resent_without_journal,
        allowed_without_journal,
        killed_while_sending,
        unfenced_without_journal,
        handler_killed,
        handler_redelivered,
        killed_before_replay,
    )
}


def limit_of(history, violation):
    for name, explains in LIMITS.items():
        # Plain Celery has no journal whose absence could explain anything.
        if not (history.plain and name.endswith("journal")) and explains(history, violation):
            return name
    return None
