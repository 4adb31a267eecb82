"""The promises, as rules over the diary. Nothing here asks failwell or a server anything."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, pairwise

from celery import states

from chaos.flows import HANDLER, ITEMS, TIME_LIMIT, UNDO
from chaos.history import (
    BROKER_FAULTS,
    CHILD_DEATHS,
    ENDS,
    PAUSES,
    SUCCESSES,
    Pass,
    Span,
)

RULES = {
    "unended": "runs that neither ended nor stalled, or could not be brought to their end",
    "false-success": "successes that the steps do not bear out",
    "errback-missing": "errbacks that did not run",
    "errback-extra": "errbacks that ran too often",
    "on-end-missing": "on_end handlers that did not run",
    "on-end-extra": "on_end handlers that ran too often",
    "state": "runs that ended in a state that their steps do not give",
    "repeat": "steps that ran again",
    "order": "steps that ran out of turn, or with a wrong input",
    "late": "steps that started after a cancel, a roll-back or the end",
    "lost-alive": "steps of a live process that were declared lost",
    "stall": "runs that were stalled with no reason",
    "eta": "steps that ran before their time",
    "time-limit": "steps that outlived their time limit",
    "item": "loop items that ran again",
    "key": "keys that started two runs",
    "undo": "roll-backs that undid too much, too little or out of turn",
}
_GOOD = ("succeeded", "partial")
#: In seconds: the finished work of a loop that a kill may repeat.
_UNSAVED_WORK = 0.1


@dataclass
class Violation:
    rule: str
    where: Pass
    text: str
    #: The run that should not have been, or the span that it is about.
    span: Span | None = None
    #: The spans before it that should have prevented it.
    earlier: list[Span] = field(default_factory=list)
    #: The calls of an errback of which one was due.
    calls: list[dict] = field(default_factory=list)


def check(history):
    found = []
    for story in history.stories.values():
        if not story.passes:
            continue
        for rule in (_repeats, _order, _items, _times, _key, _undos, _outcome):
            found += rule(history, story)
        for one in story.passes:
            found += [*_late(one), *_lost_alive(history, one), *_stalls(history, one)]
            found += _false_success(one)
            if one.has_ended:
                found += [*_state(one), *_errbacks(one), *_handlers(one)]
    return found


# Every run of a step


def _repeats(history, story):
    for name in dict.fromkeys(span.name for span in story.spans if span.name != HANDLER):
        runs = story.runs_of(name)
        for count, again in enumerate(runs[1:], 1):
            before = [one for one in runs[:count] if not _may_follow(history, story, one, again)]
            if before:
                yield Violation("repeat", story.pass_of(again), f"{name} ran again", again, before)
    for spans in story.calls:
        for first, again in pairwise(spans):
            if not _redelivered(history, story, first, again):
                text = "one call of the handler ran again"
                yield Violation("on-end-extra", story.pass_of(again), text, again, [first])


def _may_follow(history, story, first, again):
    then, now = story.pass_of(first), story.pass_of(again)
    step = story.flow.steps.get(first.name)
    if then is not now:  # A resume runs what did not succeed, and a loop's failed items.
        since = story.passes[story.passes.index(then) : story.passes.index(now)]
        # Its process died before its close, and the cancel refused the redelivery.
        requeued = step and step.acks_late and not first.done and history.struck(first)
        if requeued and then.look.get("state") == "cancelled":
            return True
        return first.outcome != "ok" or any(first.name in one.cut_off for one in since)
    asked = any(first.since < one["at"] < again.since for one in story.of("resume-stalled"))
    if asked and first.end is None and history.struck(first):  # With ``rerun_lost=True``.
        return True
    if again.start["retries"] != first.start["retries"]:
        runs = story.runs_of(again.name)
        sent = [one.start["retries"] + 1 for one in runs if one.outcome == "retries"]
        return max(again.start["retries"], first.start["retries"]) in sent
    return bool(step and step.acks_late) and _redelivered(history, story, first, again)


def _redelivered(history, story, first, again):
    """``acks_late`` asks for another run only in place of one that had not finished."""
    if history.struck(first):
        return True
    if again.since > first.until:
        return False
    since = story.of("received", first.name)[0]["at"] - history.lease
    faults = history.faults_between(since, again.since, ("restart-broker", *ENDS, *PAUSES))
    return bool(faults or story.of("copied", first.name))


def _is_limited(story, name):
    return name in story.flow.steps and story.flow.steps[name].is_limited


def _order(history, story):
    flow = story.flow
    for one in story.passes:
        for run in (run for run in one.runs if run.name in flow.steps):
            if run.start["input"] != (right := flow.inputs[run.name]):
                text = f"{run.name} was given {run.start['input']}, not {right}"
                yield Violation("order", one, text)
            for before in flow.steps[run.name].after:
                if flow.steps[before].trait == "allowed":
                    continue
                if not story.succeeded(before, run.start["at"]):
                    yield Violation("order", one, f"{run.name} ran before {before} succeeded")
                elif before in one.cut_off and not _is_redo(one, before):
                    text = f"{run.name} ran although {before} was given up"
                    spans = [span for span in one.runs if span.name == before]
                    yield Violation("order", one, text, run, spans)


def _is_redo(one, name):
    """Whether a loop runs only for its failed items. Then nothing depends on how it ends."""
    return any(
        run.outcome == "partial" and name not in one.story.pass_of(run).cut_off
        for run in one.story.runs_of(name)
        if run.since < one.since
    )


def _items(history, story):
    for first, again in combinations([span for span in story.spans if span.of("item")], 2):
        done = [item for item in first.of("item") if item["at"] < again.since]
        if first.name != again.name or not done:
            continue
        if history.struck(first):
            # The last may not have left its ``with``, so the one before it dates the kill.
            done = [item for item in done[:-1] if item["at"] < done[-2]["at"] - _UNSAVED_WORK]
        if twice := {item["item"] for item in done} & {item["item"] for item in again.of("item")}:
            text = f"{again.name} did the items {sorted(twice)} again"
            yield Violation("item", story.pass_of(again), text, again, [first])


def _due(story, name):
    """No message for this step can have been sent before then."""
    step, sent = story.flow.steps.get(name), story.of("accepted") + story.of("refused")
    ends = [story.of("end", before) for before in (step.after if step else ())]
    published = min((entry["since"] for entry in sent), default=0)
    countdown = step.countdown if step else 0
    return max([published, *(own[0]["at"] for own in ends if own)]) + countdown


def _times(history, story):
    for run in (span for span in story.spans if span.start):
        if run.outcome == "unlimited":
            yield Violation("time-limit", story.pass_of(run), f"nothing ended {run.name}")
    for name, step in story.flow.steps.items():
        for run in story.runs_of(name)[:1] if step.countdown else ():
            if (early := _due(story, name) - run.start["at"]) > 0.01:
                yield Violation("eta", story.pass_of(run), f"{name} ran {early:.1f} s early")


def _key(history, story):
    holders = {entry["holder"] for entry in story.of("accepted")}
    if len(holders) > 1:
        yield Violation("key", story.passes[0], f"its starts got the runs {sorted(holders)}")
    for run in (span for span in story.spans if span.start and span.name in story.flow.steps):
        if holders and int(run.taken["id"].split("-")[-1]) not in holders:
            text = f"{run.taken['id']} ran, of a start that was not accepted"
            yield Violation("key", story.pass_of(run), text, run)


def _undos(history, story):
    flow = story.flow
    undos = [span for span in story.spans if span.start and span.name.startswith(UNDO)]
    # What a person has answered for is theirs to undo, if it finishes after all.
    theirs = {entry["step"] for entry in story.of("not-done")}
    owed = {name for name, step in flow.steps.items() if step.undo and story.succeeded(name)}
    for run in undos:
        name, at, one = run.name.removeprefix(UNDO), run.start["at"], story.pass_of(run)
        later = (flow.branch(name) - {name} - theirs) & owed
        if not story.succeeded(name, at) or run.start["input"] != flow.result_of(name):
            yield Violation("undo", one, f"{name} was undone with a result that it did not give")
        elif waiting := [other for other in later if not story.succeeded(UNDO + other, at)]:
            yield Violation("undo", one, f"{name} was undone before {sorted(waiting)}")
    for run in (span for span in story.spans if span.start and span.name in flow.steps):
        if undos and run.since > undos[0].since:
            yield Violation("late", story.pass_of(run), f"{run.name} started after an undo", run)
    for one in (one for one in story.passes if one.look.get("state") == "rolled_back"):
        if left := [n for n in owed - theirs if not story.succeeded(UNDO + n, one.look["at"])]:
            yield Violation("undo", one, f"it is rolled back, but for {sorted(left)}")


def _late(one):
    cancels = [entry["at"] for entry in one.of("cancelled") if entry["answer"]]
    told = [spans[0].start["at"] for spans in one.calls]
    for run in one.runs:
        if cancels and run.since > cancels[0]:
            yield Violation("late", one, f"{run.name} started after the cancel", run)
        # One that was given up between its claim and its first line still runs when it wakes.
        elif told and (run.since if run.name in one.cut_off else run.start["at"]) > told[0]:
            yield Violation("late", one, f"{run.name} started after the handler", run)


# What failwell said


def _lost_alive(history, one):
    for name, claim in one.cut_off.items():
        spans = [span for span in one.spans if span.name == name]
        # Only a span that began after the last clean finish can have been cut off.
        clean = [s for s in spans if s.outcome in SUCCESSES and not history.struck(s)]
        open_ = [span for span in spans if not clean or span.since < clean[0].until]
        if claim["state"] == "lost":
            right = any(map(history.struck, open_)) or _died_taking(history, one, name, clean)
        else:
            right = _is_limited(one.story, name) and any(_overran(one, span) for span in spans)
        if not right:
            last = next(reversed([span for span in spans if span.start] or spans), None)
            yield Violation("lost-alive", one, f"{name} is said to be {claim['state']}", last)


def _died_taking(history, one, name, clean):
    """A pool process tells its worker that it has a message just before it can write that down."""
    for arrival in () if clean else one.story.of("received", name):
        later = [s for s in one.story.spans if s.name == name and s.since >= arrival["at"]]
        until = min([one.look["at"], *(span.since for span in later)])
        faults = history.faults_between(arrival["at"], until, ("kill-child", "cold-stop"))
        if any(fault["worker"] == arrival["worker"] for fault in faults):
            return True
    return False


def _overran(one, span):
    arrived = [e["at"] for e in one.story.of("received", span.name) if e["at"] <= span.since]
    return span.until - max(arrived, default=span.since) >= TIME_LIMIT


def _stalls(history, one):
    story, after = one.story, history.options.stalled_after
    for look in (look for look in one.of("look") if look.get("stalled")):
        name = story.name_of(look["stalled"], look["at"])
        if look["at"] < _due(story, name) + after:
            yield Violation("stall", one, f"{name} was stalled before its time")
        trail = story.sendings(name) + story.of("received", name)
        trail = [entry for entry in trail if entry["at"] < look["at"]]
        last = max(trail, key=lambda entry: entry.get("since", entry["at"]), default=None)
        # A run that was rightly stalled may still say so just after its message has turned up.
        if last and last["event"] == "received" and last["at"] < look["at"] - after:
            faults = history.faults_between(last["at"], look["at"], (*ENDS, *PAUSES, *CHILD_DEATHS))
            own = any(fault["worker"] == last["worker"] for fault in faults)
            if not (own or history.faults_between(last["at"], look["at"], BROKER_FAULTS)):
                yield Violation("stall", one, f"{name} was stalled on a healthy worker")


def _outcome(history, story):
    """Whatever happens on the way, an accepted workflow gets its value or is rolled back."""
    last = story.passes[-1]
    if not story.of("accepted"):
        return
    look = last.look
    to_redo = look.get("state") == "partial" and _unfinished_loops(last)
    if look.get("state") not in (*_GOOD, "rolled_back") or to_redo:
        why = [entry["error"] for entry in last.of("denied")[-1:]]
        yield Violation("unended", last, " ".join([f"its run is {look.get('state')}.", *why]))
        return
    for one in story.passes:
        if one.has_ended and not set(one.look["answers"]) <= states.READY_STATES:
            yield Violation("unended", one, f"its final ids are {one.look['answers']}")
    holder = f"-{story.of('accepted')[0]['holder']}"
    for left in (entry for entry in story.of("left") if entry["id"].endswith(holder)):
        yield Violation("unended", last, f"its run was over, and is {left['state']} again")


def _false_success(one):
    story, flow, look = one.story, one.story.flow, one.look
    said = [spans[0].start for spans in one.calls if spans[0].start["state"] in _GOOD]
    said += [each for each in one.of("look") if each["state"] in _GOOD or "value" in each]
    for claim in said:
        # An allowed step gives its default also when it is lost.
        needed = [name for name, step in flow.steps.items() if step.trait != "allowed"]
        if missing := [name for name in needed if not story.succeeded(name, claim["at"])]:
            yield Violation("false-success", one, f"{missing} had not succeeded")
        elif claim["state"] == "succeeded" and (
            len(needed) < len(flow.steps) or _unfinished_loops(one)
        ):
            yield Violation("false-success", one, "it is said to have succeeded, and is partial")
    if (look.get("state") in _GOOD or "value" in look) and look.get("value") != flow.value:
        told = look.get("value", look["answers"])
        yield Violation("false-success", one, f"it gave {told}, not {flow.value}")


def _unfinished_loops(one):
    done = defaultdict(set)
    for item in one.story.of("item"):
        done[item["step"]].add(item["item"] if item["at"] < one.until else None)
    loops = [name for name, step in one.story.flow.steps.items() if step.trait.startswith("loop")]
    return [name for name in loops if not done[name] >= set(range(ITEMS))]


def _went_wrong(one):
    """The steps that raised, died or were given up, and on which the workflow depends."""
    bad, steps = set(one.cut_off), one.story.flow.steps
    for name in {run.name for run in one.runs}:
        outcomes = [run.outcome for run in one.runs if run.name == name]
        again = name in steps and steps[name].acks_late and not steps[name].is_limited
        died = outcomes[-1] is None and not again and set(outcomes) <= {None, "retries"}
        if died or not {"fails", "exits", "unlimited"}.isdisjoint(outcomes):
            bad.add(name)
    allowed = {name for name, step in steps.items() if step.trait == "allowed"}
    return {name for name in bad - allowed if not _is_redo(one, name)}


def _states(one):
    """The states that the steps' own records allow."""
    bad = _went_wrong(one)
    stopped = any(run.outcome == "stops" for run in one.runs)
    if one.look.get("undoing"):
        if not (bad or stopped or one.since):
            return {"succeeded"}
        return {"failed" if any(name.startswith(UNDO) for name in bad) else "rolled_back"}
    if bad:
        return {"failed"}
    allowed = any(step.trait == "allowed" for step in one.story.flow.steps.values())
    ended = (
        "stopped" if stopped else "partial" if allowed or _unfinished_loops(one) else "succeeded"
    )
    # A run whose last step has begun may still succeed; and a redo that is lost does not count.
    lost_redo = any(_is_redo(one, name) for name in one.cut_off)
    return {ended, *["cancelled"] * bool(one.of("cancel")), *["partial"] * lost_redo}


def _state(one):
    right = _states(one)
    told = {one.look["state"], *(spans[0].start["state"] for spans in one.calls)}
    if len(told) > 1 or not told <= right:
        yield Violation("state", one, f"it ended as {sorted(told)}, not {sorted(right)}")


def _errbacks(one):
    calls, flow = one.of("errback"), one.story.flow
    bad = {name for name in _went_wrong(one) if not name.startswith(UNDO)}
    # A failure that the steps do not give is the concern of the rule on states, but needs one too.
    unasked = not bad and _states(one).isdisjoint({one.look["state"]})
    unasked = unasked and (one.look["state"] == "failed" or bool(one.look.get("undoing")))
    if not flow.is_group:
        due = [("the workflow", calls, bool(bad) or unasked)]
    else:  # As Celery documents, once for each member that fails.
        due = [(n, [c for c in calls if f"-{n}-" in c["id"]], n in bad) for n in flow.steps]
    # As documented, none runs after a cancel. One whose call raised may have taken effect.
    cancelled = len(one.of("cancel")) > sum(e["answer"] is False for e in one.of("cancelled"))
    for what, own, failed in due:
        if failed and not own and not cancelled:
            yield Violation("errback-missing", one, f"{what} failed, and no errback ran")
        elif len(own) > failed:
            yield Violation("errback-extra", one, f"{len(own)} ran for {what}", calls=own * failed)


def _handlers(one):
    if not one.calls:
        yield Violation("on-end-missing", one, "the run ended, and its handler never ran")
    elif len(one.calls) > 1:
        yield Violation("on-end-extra", one, f"the handler was called {len(one.calls)} times")
