"""The promises, as rules over the diary. Nothing here asks failwell or a server anything."""

from collections import defaultdict
from dataclasses import dataclass, field

from celery import states

from chaos.history import FATAL, Pass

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


@dataclass
class Violation:
    rule: str
    where: Pass
    text: str
    #: The diary's entries that show it.
    evidence: list[dict] = field(default_factory=list)


def check(history):
    found = []
    for passes in history.passes.values():
        for one in passes:
            found += [*_order(one), *_repeats(one), *_lost_alive(history, one)]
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


def _repeats(one):
    attempts = defaultdict(list)
    for start in one.of("start"):
        attempts[start["step"], start["retries"]].append(start)
    for (name, _), starts in attempts.items():
        late = one.flow.steps[name].acks_late
        unasked = [start for start in starts if not (late and start["redelivered"])]
        if len(unasked) > 1:
            yield Violation("repeat", one, f"{name} ran {len(starts)} times", starts)
    if one.earlier is None:
        return
    for name in dict.fromkeys(name for name, _ in attempts):
        done = [end for end in one.earlier.of("end", name) if end["outcome"] == "ok"]
        # A step that replaces itself has succeeded only once its first heir is out.
        heirs = [heir for heir, step in one.flow.steps.items() if name in step.after]
        replaces = one.flow.steps[name].trait == "replaces"
        unsent = replaces and not any(one.earlier.sendings(heir) for heir in heirs)
        if done and not unsent and name not in one.earlier.lost:
            text = f"{name} had succeeded, and the resume ran it again"
            yield Violation("repeat", one, text, done + one.of("start", name))


def _lost_alive(history, one):
    for name, worker in one.lost.items():
        starts = [start for start in one.of("start", name) if start["worker"] == worker]
        if starts and (history.struck(starts[-1]) or history.pauses_before(starts[-1])):
            continue
        # Its process may have died after it took the message, but before the task's first line.
        arrivals = [entry for entry in one.of("received", name) if entry["worker"] == worker]
        if name not in one.flow.steps:  # Celery's task that polls for a chord writes no entries.
            arrivals = one.entries[:1]
        if arrivals and not (starts and starts[-1]["at"] > arrivals[-1]["at"]):
            faults = history.faults_between(arrivals[-1]["at"], one.look["at"], FATAL)
            if any(fault["worker"] == worker for fault in faults):
                continue
        yield Violation("lost-alive", one, f"{name} was declared lost on {worker}", starts)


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
    # A step also fails if it cannot store its result or send its successor.
    may_fail = _met_outage(history, one) and one.look["state"] in ("failed", None)
    if not one.flow.is_group:
        due = [("the workflow", calls, bool(bad) or one.look["state"] == "failed")]
    else:  # As Celery documents, once for each member that fails.
        due = [
            (name, [call for call in calls if call["id"].split("-")[1] == name], name in bad)
            for name in one.flow.steps
        ]
    for what, own, failed in due:
        if failed and not own:
            yield Violation("errback-missing", one, f"{what} failed, and no errback ran")
        elif len(own) > (1 if failed or may_fail else 0):
            yield Violation("errback-extra", one, f"{len(own)} errbacks ran for {what}", own)


def _met_outage(history, one):
    """Whether the broker or the results were away, or just back, as one of its steps ended.

    The task that polls for a chord writes no entries, so it may have ended at any time between
    the last step and the handler.
    """
    spans = [(end["at"] - history.RECONNECT, end["at"] + 1) for end in one.of("end")]
    for call in one.of("on_end")[:1] if spans else ():
        if (call.get("cause") or {}).get("task") == "celery.chord_unlock":
            spans.append((spans[-1][0], call["at"]))
    polls = [call for call in one.of("errback") if "chord_unlock" in call["error"]]
    spans += [(call["at"] - history.RECONNECT, call["at"]) for call in polls]
    return any(history.faults_between(*span, history.away) for span in spans)


def _handlers(history, one):
    calls = one.of("on_end")
    if not calls:
        yield Violation("on-end-missing", one, "the run ended, and its handler never ran")
        return
    if len(calls) > 1:
        yield Violation("on-end-extra", one, f"the handler ran {len(calls)} times", calls)
    first, expected = calls[0], _state_by_diary(one)
    excused = first["state"] == "failed" and _met_outage(history, one)
    if first["state"] != expected and not excused:
        text = f"the handler was told {first['state']}, but the steps say {expected}"
        yield Violation("on-end-wrong", one, text, [first])
    elif after := [start for start in one.of("start") if start["at"] > first["at"]]:
        text = f"{after[0]['step']} started after the handler ran"
        yield Violation("on-end-wrong", one, text, [first, *after])


def _state_by_diary(one):
    if _went_wrong(one):
        return "failed"
    if any(end["outcome"] == "stops" for end in one.of("end")):
        return "stopped"
    allowed = any(step.trait == "allowed" for step in one.flow.steps.values())
    return "partial" if allowed else "succeeded"
