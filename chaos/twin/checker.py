"""The twin run's rules. They read only the diary, and no fault excuses anything."""

from collections import Counter, defaultdict
from typing import NamedTuple

RULES = {
    "runs": "workflows with a step that ran too often or too seldom",
    "input": "workflows with a step that got a wrong input",
    "errback": "workflows whose errback ran",
    "value": "workflows whose value did not arrive",
    "report": "runs that failwell reported as gone wrong",
    "missed": "faults that did not strike their steps",
}
_HEALTHY_RUN = ("succeeded", "running", "unknown")
_BAD_STEP = ("failed", "lost", "stopped", "cancelled")


class Violation(NamedTuple):
    rule: str
    flow: int | None
    text: str


def check(entries):
    flows, rest = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for entry in entries:
        (flows[entry["flow"]] if "flow" in entry else rest)[entry["event"]].append(entry)
    found = [
        Violation(rule, number, text)
        for number, own in flows.items()
        for rule, text in (*_steps(own), *_answers(own))
    ]
    found += [Violation("report", None, f"run {e['id']} was {e['state']}") for e in rest["listed"]]
    return found + [Violation("missed", None, text) for text in _missed(flows, rest)]


def _steps(own):
    [plan] = own["planned"]
    attempts = plan["attempts"].items()
    due = {(step, retry): plan["times"] for step, count in attempts for retry in range(count)}
    ran = Counter((start["step"], start["retries"]) for start in own["start"])
    for step, retry in sorted({*due, *ran}):
        if ran[step, retry] != (times := due.get((step, retry), 0)):
            yield "runs", f"{step}, try {retry + 1}, ran {ran[step, retry]} times, not {times}"
    for start in own["start"]:
        if start["input"] != (right := plan["inputs"][start["step"]]):
            yield "input", f"{start['step']} was given {start['input']}, not {right}"
    for call in own["errback"]:
        yield "errback", f"its errback ran, for {call['error']}"


def _answers(own):
    [plan] = own["planned"]
    for refusal in own["refused"]:
        yield "value", f"sending it raised {refusal['error']}"
    if own["stuck"] or not own["told"]:
        yield "value", "it did not end"
    for told in own["told"]:
        if set(told["states"]) != {"SUCCESS"} or told["value"] != plan["value"]:
            yield "value", f"its client got {told['states']} {told['value']}, not {plan['value']}"
    for report in own["report"]:
        bad = {step: state for step, state in report["steps"].items() if state in _BAD_STEP}
        if bad or report["state"] not in _HEALTHY_RUN:
            yield "report", f"its run is {report['state']}, with the steps {bad}"


def _missed(flows, rest):
    """A run that did less than it set out to do proves nothing."""
    if not rest["finished"]:
        yield " ".join(["the run was cut short", *(entry["error"] for entry in rest["aborted"])])
    struck = {fault["kind"] for fault in rest["fault"]}
    for schedule in rest["schedule"]:
        yield from (f"{kind} never struck" for kind in schedule["kinds"] if kind not in struck)
    for fault in rest["fault"]:
        if not fault["targets"] or not all(_waits(flows[n], fault) for n in fault["targets"]):
            yield f"{fault['kind']} struck when its steps were not in place"


def _waits(own, fault):
    """Whether a step was at its gate, on the chosen worker, as the fault began."""
    since = fault["since"]
    ended = {done["step"] for done in own["done"] if done["at"] < since - 0.001}
    return any(
        start["gate"] and start["worker"] == fault["worker"] and start["at"] <= since
        for start in own["start"]
        if start["step"] not in ended
    )
