"""What the dialogs ask for, and what their answers mean. No field starts with a saved value."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flask import request

from failwell.context import AppContext
from failwell.core.redaction.redact import Redactor
from failwell.core.report.run import Step
from failwell.core.ticket import digest, fresh
from failwell.engine.containment import Contained
from failwell.engine.resume.calls import Call
from failwell.engine.resume.choice import Options
from failwell.engine.undo.deciding import Answers
from failwell.operate import bulk, values
from failwell.operate.bulk import Action, Verb
from failwell.web.jobs import person

#: So many steps get fields.
STEPS = 20


class Parameter(NamedTuple):
    name: str
    is_secret: bool


def key_of(step: Step) -> str:
    """For a field's name, which cannot carry every id."""
    return digest(step.id)


def parameters(context: AppContext, task: str, shown: str = "") -> list[Parameter]:
    """Those that the task declares. What ``**kwargs`` takes is named only if ``shown`` names it."""
    if context.task(task) is None:
        # A Django site imports its tasks only when it needs them.
        with Contained("import", "task", task):
            context.app.loader.import_default_modules()
    outside_values = re.sub(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*"|\([^()]*\)""", "", shown)
    passed = dict.fromkeys(re.findall(r"(?:^|, )(\w+)=", outside_values))
    redactor = Redactor(context.settings.redact)
    names = Call(context.task(task), (), passed).names
    return [Parameter(name, redactor.is_secret(name)) for name in names]


def action(verb: Verb, steps: Sequence[Step] = ()) -> Action:
    """Raises ``ValueError`` with what was mistyped."""
    form, ids = request.form, {key_of(step): step.id for step in steps}

    def step_of(key: str) -> str:
        if key not in ids:
            raise ValueError("This form names a step that the run no longer has. Reload the page.")
        return ids[key]

    choices = {step_of(key): choice for key, choice in _fields("did")}
    done = {step_of(key): values.result(text) for key, text in _fields("done")}
    for step, choice in choices.items():
        if (choice == "yes") != (step in done):
            raise ValueError(
                "Give a result for each step that has done its work (null for none), and for no "
                "other."
            )
    arguments: dict[str | None, dict[str, object]] = {}
    for target, text in _fields("set"):
        key, _, name = target.partition(":")
        value = values.argument(name, text, exact=bool(form.get("exact")))
        arguments.setdefault(step_of(key) if key else None, {})[name] = value
    once, rate = form.get("once", ""), form.get("rate", "").strip()
    return Action(
        verb,
        Options(bool(form.get("rerun_lost")), bool(form.get("rerun_expired")), done, arguments),
        Answers.of(done, [step for step in choices if step not in done]),
        terminate=bool(form.get("terminate")),
        keep_going=bool(form.get("keep_going")),
        rate=bulk.rate(rate) if rate else None,
        by=person(),
        id=once if re.fullmatch("[0-9a-f]{8,32}", once) else fresh(8),
    )


def _fields(kind: str) -> Iterator[tuple[str, str]]:
    for name, text in request.form.items():
        if name.startswith(f"{kind}:") and text.strip():
            yield name.partition(":")[2], text
