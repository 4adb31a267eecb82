"""The promises, as rules over the diary. Nothing here asks failwell or a server anything."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from celery import states

from chaos.history import FATAL, PASSING_ON, REDELIVERING, Pass

RULES = {
    "unended": "workflows that never ended",
    "value": "workflows without the right value after resume",
    "order": "steps that ran after a failed predecessor",
    "repeat": "steps that ran again",
    "errback-missing": "errbacks that did not run",
    "errback-extra": "errbacks that ran once too often",
    "on-end-missing": "on_end handlers that did not run",
    "on-end-extra": "on_end handlers that ran twice",
    "on-end-wrong": "on_end handlers that ran early or with a wrong state",
    "lost-alive": "steps of a live worker that were declared lost",
}
_RAISED = ("fails", "exits")
#: In seconds: from a call that a server's absence broke until its error is written down.
_FAILING = 0.5


@dataclass
class Violation:
    rule: str
    where: Pass
    text: str
    #: The diary's entries that show it.
    evidence: list[dict] = field(default_factory=list)
    #: The steps that it is about, where the evidence does not say.
    steps: frozenset[str] = frozenset()


def check(history):
    found = []
    for passes in history.passes.values():
        for one in passes:
            found += [*_order(one), *_repeats(history, one), *_lost_alive(history, one)]
            if one.look:
                found += [*_ending(history, one), *_errbacks(history, one)]
        if passes[0].look:
            found += _value(passes)
    return found


def _has_ended(history, one):
    answered = all(answer in states.READY_STATES for answer in one.look["answers"])
    return answered and (history.plain or one.look["state"] not in (None, "running"))


def _ending(history, one):
    if not _has_ended(history, one):
        told = f"its final ids are {one.look['answers']} and its run is {one.look['state']}"
        yield Violation("unended", one, told)
    elif not history.plain:
        yield from _handlers(history, one)


def _value(passes):
    flow, last = passes[0].flow, passes[-1]
    why = [entry["error"] for entry in last.of("not-resumed")]
    if why or last.look.get("value") != flow.value:
        told = last.look.get("value", last.look.get("answers"))
        yield Violation("value", last, " ".join([f"got {told}, not {flow.value}.", *why]))
        return
    for name, step in flow.steps.items():
        # An allowed step gives its default also when it is lost.
        ends = [end for one in passes for end in one.of("end", name)]
        if step.trait != "allowed" and not any(end["outcome"] == "ok" for end in ends):
            yield Violation("value", last, f"a value was given, but {name} never succeeded")
            return


def _order(one):
    flow = one.flow
    for start in one.of("start"):
        name = start["step"]
        for before in flow.steps[name].after:
            if flow.steps[before].trait == "allowed":
                continue
            ends = one.of("end", before) + (one.earlier.of("end", before) if one.earlier else [])
            if not any(end["outcome"] == "ok" and end["at"] <= start["at"] for end in ends):
                yield Violation("order", one, f"{name} ran before {before} succeeded", [start])
                break
            if before in one.lost:
                text = f"{name} ran although {before} was declared lost"
                yield Violation("order", one, text, [*ends, start])
                break
        else:
            if start["input"] != flow.inputs[name]:
                text = f"{name} was given {start['input']}, not {flow.inputs[name]}"
                yield Violation("order", one, text, [start])


def _repeats(history, one):
    attempts = defaultdict(list)
    for start in one.of("start"):
        attempts[start["step"], start["retries"]].append(start)
    for (name, _), starts in attempts.items():
        unasked = _unasked(history, one, starts) if one.flow.steps[name].acks_late else starts
        if len(unasked) > 1:
            yield Violation("repeat", one, f"{name} ran {len(starts)} times", unasked)
    if one.earlier is None:
        return
    for name in dict.fromkeys(name for name, _ in attempts):
        done = [end for end in one.earlier.of("end", name) if end["outcome"] == "ok"]
        # A step that replaces itself has succeeded only once its first heir is out.
        heirs = one.flow.successors(name)
        replaces = one.flow.steps[name].trait == "replaces"
        unsent = replaces and not any(one.earlier.sendings(heir) for heir in heirs)
        if done and not unsent and name not in one.earlier.lost:
            text = f"{name} had succeeded, and the resume ran it again"
            yield Violation("repeat", one, text, done + one.of("start", name))


def _unasked(history, one, starts):
    """``acks_late`` asks for another run only in place of one that had not finished."""
    if history.plain:  # It has nothing but the acknowledgement to tell it that a run finished.
        return [start for start in starts if not start["redelivered"]]
    if sum(not start["redelivered"] for start in starts) > 1:
        return starts
    unasked, overlaps = [], 0
    for start, again in pairwise(starts):
        if history.cut_short(one, start):
            continue
        end = one.end_of(start)
        running = end is None or again["at"] <= history.passed_on_by(end)
        if running and overlaps < _redeliveries(history, one, again):
            overlaps += 1
        else:
            unasked.append(start)
    return unasked + starts[-1:]


def _redeliveries(history, one, start):
    """How often the broker had had a reason to deliver a step again."""
    since = one.of("received", start["step"])[0]["at"]
    sent = min([since, *(entry["since"] for entry in one.sendings(start["step"]))])
    timeouts = (start["at"] - since) // history.visibility_timeout if history.on_redis else 0
    return timeouts + len(history.faults_between(sent, start["at"], REDELIVERING))


def _lost_alive(history, one):
    for name, worker in one.lost.items():
        starts = [start for start in one.of("start", name) if start["worker"] == worker]
        if starts and (history.cut_short(one, starts[-1]) or history.pauses_before(starts[-1])):
            continue
        if not _died_before_starting(history, one, name, starts):
            yield Violation("lost-alive", one, f"{name} was declared lost on {worker}", starts)


def _died_before_starting(history, one, name, starts):
    """Whether its process may have died after it took the message, but before the first line."""
    worker = one.lost[name]
    arrivals = [entry for entry in one.of("received", name) if entry["worker"] == worker]
    if name not in one.flow.steps:  # Celery's task that polls for a chord writes no entries.
        arrivals = one.entries[:1]
    if not arrivals:
        return False
    if starts:
        # A further message for a step that has finished is only a copy.
        end = one.end_of(starts[-1])
        if starts[-1]["at"] > arrivals[-1]["at"] or (end and end["outcome"] != "retries"):
            return False
    ended = (one.of("on_end") or [one.look])[-1]["at"]
    faults = history.faults_between(arrivals[-1]["at"], ended, FATAL)
    return any(fault["worker"] == worker for fault in faults)


def _went_wrong(one):
    """The steps that raised, died or were declared lost, and were not allowed to."""
    bad = set(one.lost)
    for start in one.of("start"):
        name = start["step"]
        if end := one.end_of(start):
            bad |= {name} if end["outcome"] in _RAISED else set()
        elif not one.flow.steps[name].acks_late and start is one.of("start", name)[-1]:
            # One that died and has a copy all the same is the concern of the rule on repeats.
            bad |= set() if any(map(one.end_of, one.copies(start))) else {name}
    return bad - {name for name, step in one.flow.steps.items() if step.trait == "allowed"}


def _errbacks(history, one):
    calls, bad = one.of("errback"), _went_wrong(one)
    may_fail = _could_not_send(history, one) and one.look["state"] in ("failed", None)
    if not one.flow.is_group:
        due = [("the workflow", calls, bad, bool(bad) or one.look["state"] == "failed")]
    else:  # As Celery documents, once for each member that fails.
        due = [
            (name, [c for c in calls if c["id"].split("-")[1] == name], {name}, name in bad)
            for name in one.flow.steps
        ]
    for what, own, steps, failed in due:
        if failed and not own:
            text = f"{what} failed, and no errback ran"
            yield Violation("errback-missing", one, text, steps=frozenset(steps))
        elif len(own) > (1 if failed or may_fail else 0):
            yield Violation("errback-extra", one, f"{len(own)} errbacks ran for {what}", own)


def _could_not_send(history, one):
    """Whether the broker or the results were away just when a failure is the documented outcome.

    That is when the results are away as a group is sent or a chord is joined. Anything else is
    passed on when the server is back, except in plain Celery.
    """
    flow = one.flow
    for end in one.of("end"):
        after = flow.successors(end["step"])
        joins = any(len(flow.steps[name].after) > 1 for name in after)
        sends = len(after) > 1 or joins
        met = history.faults_between(end["at"], end["at"] + PASSING_ON, _failing_faults(history))
        if met and (history.plain or (sends and not one.of("start", flow.finals[0]))):
            return True
    return _poll_could_not_send(history, one)


def _failing_faults(history):
    return history.away if history.plain else history.results_away


def _poll_could_not_send(history, one):
    """The task that polls for a chord writes no entries, so its errback must date its failure."""
    causes = [(call.get("cause") or {}).get("task") for call in one.of("on_end")]
    for call in () if history.on_redis else one.of("errback")[:1]:
        if "chord_unlock" in call["error"] or "celery.chord_unlock" in causes:
            # Without the results, the ending waits for a rescuer.
            waited = call["at"] - 2 * history.lease - _FAILING
            return bool(
                history.faults_between(call["at"] - _FAILING, call["at"], _failing_faults(history))
                or history.faults_between(waited, call["at"], history.results_away)
            )
    return False


def _handlers(history, one):
    calls = one.of("on_end")
    if not calls:
        yield Violation("on-end-missing", one, "the run ended, and its handler never ran")
        return
    if len(calls) > 1:
        yield Violation("on-end-extra", one, f"the handler ran {len(calls)} times", calls)
    first, expected = calls[0], state_by_diary(one)
    excused = first["state"] == "failed" and _could_not_send(history, one)
    if first["state"] != expected and not excused:
        text = f"the handler was told {first['state']}, but the steps say {expected}"
        yield Violation("on-end-wrong", one, text, [first], frozenset(_deciding(one)[expected]))
    elif after := [start for start in one.of("start") if start["at"] > first["at"]]:
        text = f"{after[0]['step']} started after the handler ran"
        late = frozenset(start["step"] for start in after)
        yield Violation("on-end-wrong", one, text, [first, *after], late)


def _deciding(one):
    """For each state of a run, the worst first: the steps that speak for it."""
    steps = one.flow.steps
    return {
        "failed": _went_wrong(one),
        "stopped": {end["step"] for end in one.of("end") if end["outcome"] == "stops"},
        "partial": {name for name, step in steps.items() if step.trait == "allowed"},
        "succeeded": set(steps),
    }


def state_by_diary(one):
    return next(state for state, steps in _deciding(one).items() if steps)
