"""Where a promise cannot hold. Each limit needs its own evidence in the diary, and has a ceiling.

None of them covers a false success, a missing errback or a wrong undo.
"""

import math

from chaos.flows import POLL
from chaos.history import DEATHS, OUTAGES, PAUSES

#: In seconds: how long after an errback a worker's main process may have yet to tell the journal.
_CLOSING = 1


def _unheard(history, spooled, moment):
    """Whether what a worker wrote that it had put by may still have been waiting."""
    return any(entry["at"] <= moment <= history.spooled_until(entry) for entry in spooled)


def _spooled(one, span):
    """By its process, or by the worker's main one, which ends a step for a process that died."""
    same = (span.taken["id"], span.taken["worker"])
    own = [e for e in one.story.of("spooled") if (e["id"], e["worker"]) == same]
    return [entry for entry in own if entry["at"] >= span.since]


def _given_up_before_replay(history, spooled):
    return any(
        history.faults_on(entry, entry["at"], history.spooled_until(entry)) for entry in spooled
    )


def without_journal(history, violation):
    """A worker wrote that it ran without the journal, which alone could have prevented this."""
    one, span, earlier = violation.where, violation.span, violation.earlier
    if violation.rule == "lost-alive":
        return bool(span) and _given_up_before_replay(history, _spooled(one, span))
    if violation.rule == "errback-extra":
        return _all_but_one(violation.calls, lambda call: _errback_unheard(history, one, call))
    if span is None:
        return False
    if violation.rule == "item":
        # What a loop did in an outage is put by as its step ends, and so is lost with its process.
        spans = (span, *filter(history.struck, earlier))
        items = [item for each in spans for item in each.of("item")]
        if any(item["unrecorded"] for item in items):
            return True
    if span.unrecorded:
        return True
    if violation.rule in ("late", "key"):
        # It may have been sent by a step that ran without the journal, or be a copy of one.
        related = (span.name, *one.story.flow.steps[span.name].after) if _is_step(one, span) else ()
        earlier = [run for run in one.runs if run.name in related and run.unrecorded]
        return any(_unheard(history, _spooled(one, run), span.start["at"]) for run in earlier)
    at = span.start["at"]
    return bool(earlier) and all(
        _unheard(history, _spooled(one, run), at)
        or _slipped_through(one, run)
        or _outdated(run, span)
        for run in earlier
    )


def _outdated(run, again):
    """It ran unrefused, although a resume had already put another message in its place."""
    old, new = (span.start.get("resumed", 0) for span in (run, again))
    return run.unrecorded and old < new <= run.start["at"]


def _slipped_through(one, run):
    """It ran after a cancel or a loss, unrefused. A resume with ``rerun_lost`` runs it again."""
    then = one.story.pass_of(run)
    cancelled = any(entry["at"] < run.since for entry in then.of("cancel"))
    given_up = cancelled or run.name in one.story.flow.branch(*then.cut_off)
    return run.unrecorded and then is not one and given_up


def _is_step(one, span):
    return span.name in one.story.flow.steps


def _errback_unheard(history, one, call):
    span, own = history.span_of(call), _after(call, one.of("spooled"))
    if span and own and history.faults_on(call, span.since, call["at"], ["long-pause"]):
        return True  # It woke, and could not ask whether it had been given up.
    if own and not span:  # The main process ends a step whose own process is gone.
        same = (own[0]["id"], call["worker"])
        spans = [each for each in one.spans if (each.taken["id"], each.taken["worker"]) == same]
        gone = [each for each in spans if each.since < call["at"] and not each.done]
        span = next(reversed(gone), None)
    return bool(span and span.unrecorded) or _given_up_before_replay(history, own)


def _after(call, entries):
    """Those that the same process wrote since."""
    process = (call["worker"], call["pid"])
    return [e for e in entries if (e["worker"], e["pid"]) == process and e["at"] >= call["at"]]


def _all_but_one(calls, explained):
    return len(calls) > 1 and sum(not explained(call) for call in calls) <= 1


def killed_half_way(history, violation):
    """A process died after it had called an errback or sent part of a group, but not said so."""
    one = violation.where
    if violation.rule == "errback-extra":
        return _all_but_one(violation.calls, lambda call: _errback_struck(history, violation, call))
    if violation.rule != "order" or not violation.earlier:
        return False
    sender, told = violation.earlier[-1], [spans[0].since for spans in one.calls]
    members = one.story.flow.successors(sender.name)
    in_time = violation.span.since < min(told, default=math.inf)
    return len(members) > 1 and in_time and history.struck(sender)


def _errback_struck(history, violation, call):
    """Its process was struck before the journal heard of this call, and another then made it."""
    span, at = history.span_of(call), call["at"]
    heard = min((e["at"] for e in _after(call, violation.where.of("heard"))), default=math.inf)
    last = max(other["at"] for other in violation.calls if other is not call)
    # A process asks the journal as its step ends. It can be frozen between that and the call.
    asked, until = ((span.end or span.taken)["at"], span.until) if span else (0, at + _CLOSING)
    for pause in history.faults_on(call, asked if span else at - _CLOSING, until, ["long-pause"]):
        if asked <= pause["since"] < min(heard, last):
            return True
    if heard < math.inf or last < at:
        return False
    if span:
        return not span.done and history.struck(span)
    # A shutdown can take long, and the diary has the death only once it is sure.
    deaths = history.faults_on(call, at, until, DEATHS)
    return any(death["kind"] == "kill-worker" or death["until"] <= until + 1 for death in deaths)


def first_message_lost(history, violation):
    """The broker lost the first message of a run that ``start`` did not record."""
    one, story = violation.where, violation.where.story
    unknown = violation.rule == "unended" and one.look and one.look["state"] is None
    if not unknown or story.spans or len(story.flow.firsts) > 1:
        return False
    [sent, *_] = story.of("accepted")
    # Without a key, ``start`` sends as ``delay`` does while the journal is away.
    away = history.faults_between(sent["since"] - history.lease, sent["at"], OUTAGES)
    plainly = story.flow.sent_by == "delay" or (story.flow.sent_by == "start" and away)
    return bool(plainly) and _lost(history, story, sent)


def _lost(history, story, sent):
    """Whether a fault hit a message between the broker and a worker.

    RabbitMQ, with no publisher confirms, loses what it has not written when it stops, also what a
    worker has yet to acknowledge. Celery's Redis transport pops a message and only then lists it
    as unacknowledged. A queue is first in, first out, so the message had left it before any later
    one arrived. It may then wait a moment with a busy worker, or for long with a paused one.
    """
    on_redis = history.options.on_redis
    if on_redis and story.of("received"):
        return False
    window = (sent["since"], history.next_delivery(sent["at"]) + 1)
    return bool(history.faults_between(*window, ("restart-broker", *DEATHS * on_redis))) or any(
        history.faults_between(sent["at"], pause["until"], ["restart-broker"])
        for pause in history.faults_between(*window, PAUSES)
    )


def join_in_outage(history, violation):
    """The results went away as a step sent a group or joined a chord, which then fails its run."""
    one, flow = violation.where, violation.where.story.flow
    told = {one.look.get("state"), *(spans[0].start["state"] for spans in one.calls)}
    if violation.rule != "state" or told not in ({"failed"}, {"rolled_back"}):
        return False
    for span in one.spans:
        after = flow.successors(span.name)
        joins = len(after) > 1 or any(len(flow.steps[name].after) > 1 for name in after)
        if span.done and (span.name == POLL or (joins and span.end)):
            if history.faults_between((span.end or span.taken)["at"], span.until, OUTAGES):
                return True
    return False


#: Each limit, and the most workflows in 1,000 that may meet it.
LIMITS = {
    "without-journal": (without_journal, 5),
    "killed-half-way": (killed_half_way, 2),
    "first-message-lost": (first_message_lost, 2),
    "join-in-outage": (join_in_outage, 2),
}


def limit_of(history, violation):
    return next((name for name, (fits, _) in LIMITS.items() if fits(history, violation)), None)


def ceiling(limit, workflows):
    return math.ceil(LIMITS[limit][1] * workflows / 1000)
