"""Resuming with corrected arguments."""

from datetime import date, datetime, timezone
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pytest
from celery import chain, chord, group
from click.testing import CliRunner

import failwell
from apps.in_memory import build
from apps.till import Till
from failwell import points
from failwell.cli import failwell as command
from failwell.testing import Worker

CARD = "4111-2222-3333"


@pytest.fixture
def shop():
    shop = build(accept_content=["json", "pickle", "msgpack"])

    @shop.task(bind=True)
    def charge(self, order, currency="eur", *, password=None):
        shop.seen.append((order, currency))
        if currency not in ("EUR", "USD"):
            raise ValueError(f"no such currency: {currency}")
        return f"{order} {currency}"

    shop.charge = charge
    with Worker(shop.app) as shop.worker:
        yield shop


def ended(shop, workflow):
    result = workflow.delay()
    shop.worker.drain()
    return failwell.report(result)


def resume(shop, run, step=None, **values):
    step = step or run.cause
    return failwell.resume(run.id, arguments={step.id: values}, app=shop.app)


def again(shop, run):
    shop.worker.drain()
    return failwell.report(run.id, app=shop.app)


def type_in(shop, *words, code=0):
    words += ("--no-wait",) * (words[0] == "resume")  # The test's worker runs only when asked.
    result = CliRunner().invoke(command, words, obj=SimpleNamespace(app=shop.app))
    assert result.exit_code == code, result.output
    return result.output


WAYS = {
    "position": lambda shop: shop.charge.s(7, "eur"),
    "name": lambda shop: shop.charge.s(currency="eur", order=7),
    "default": lambda shop: shop.charge.s(7),
    "after a result": lambda shop: shop.add.s(3, 4) | shop.charge.s("eur"),
    "pickle": lambda shop: shop.charge.s(7, "eur").set(serializer="pickle", compression="gzip"),
    "msgpack": lambda shop: shop.charge.s(7, "eur").set(serializer="msgpack"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_parameter_is_corrected_however_it_was_passed(shop, way):
    run = ended(shop, WAYS[way](shop))
    assert resume(shop, run, currency="EUR").get() == "7 EUR"
    run = again(shop, run)
    assert (run.state, shop.seen) == ("succeeded", [(7, "eur"), (7, "EUR")])
    assert {*run.steps[-1].arguments.split(", ")} == {"order=7", "currency='EUR'"}
    old = "not passed" if way == "default" else "'eur'"
    assert [(one.action, one.detail) for one in run.history] == [
        ("correct", f"charge[{run.steps[-1].id}] currency from {old} to 'EUR'"),
        ("resume", ""),
    ]


@pytest.mark.parametrize("before", ["step", "chord"])
def test_so_is_what_the_step_before_returned(shop, before):
    first = shop.add.s(1) if before == "step" else group(shop.add.s(1), shop.add.s(2))
    run = ended(shop, first | shop.charge.s("eur") | shop.echo.s())
    assert resume(shop, run, order=9, currency="USD").get() == "9 USD"
    assert shop.worker.ran.count("add") == (1 if before == "step" else 2)


def test_a_correction_holds_through_another_failure(shop):
    run = ended(shop, shop.charge.s(7, "eur"))
    resume(shop, run, order=8)
    failwell.resume(again(shop, run).id, app=shop.app)
    assert resume(shop, again(shop, run), currency="EUR").get() == "8 EUR"
    assert shop.seen == [(7, "eur"), (8, "eur"), (8, "eur"), (8, "EUR")]


def test_it_holds_if_the_resume_dies_before_it_sends(shop):
    def die():
        points.disarm("before preparing")
        raise KeyboardInterrupt

    run = ended(shop, shop.charge.s(7, "eur"))
    points.arm("before preparing", die)
    with pytest.raises(KeyboardInterrupt):
        resume(shop, run, currency="EUR")
    with pytest.raises(failwell.CannotResume, match="under way"):
        resume(shop, run, currency="USD")
    assert failwell.resume(run.id, app=shop.app).get() == "7 EUR"


LATER = {
    "chain": lambda shop, step: shop.add.s(7) | shop.add.s() | step,
    "immutable": lambda shop, step: shop.add.s(1) | shop.charge.si(7, "eur").set(**step.options),
    "link": lambda shop, step: shop.add.s(7).set(link=step),
    "member": lambda shop, step: shop.add.s(7) | group(step, shop.add.s()),
    "header": lambda shop, step: shop.add.s(7) | chord([step, shop.add.s()], shop.add.si()),
    "body": lambda shop, step: chord([shop.add.s(7), shop.add.s(8)], step),
    "far body": lambda shop, step: chord(
        [chord([shop.add.s(1), shop.add.s(2)], shop.add.si(7)), shop.add.s(8) | shop.add.s()], step
    ),
}


@pytest.mark.parametrize("result_too", [False, True])
@pytest.mark.parametrize("place", LATER)
def test_a_step_that_has_not_run_yet(shop, place, result_too):
    shop.worker.fail(shop.add, always=True)
    run = ended(shop, LATER[place](shop, shop.charge.s("eur").set(task_id="later")))
    values = {"currency": "EUR"} | ({"order": 99} if result_too else {})
    failwell.resume(run.id, arguments={"later": values}, app=shop.app)
    assert (again(shop, run).state, shop.seen) == ("failed", [])
    shop.worker.mend()
    failwell.resume(run.id, app=shop.app)
    order = 99 if result_too else [7, 8] if "body" in place else 7
    assert (again(shop, run).state, shop.seen) == ("succeeded", [(order, "EUR")])


def test_a_later_step_after_one_that_is_done_by_hand(shop):
    run = ended(shop, shop.crash.s() | shop.charge.s("eur"))
    options = {"done": {run.cause.id: 5}, "arguments": {run.steps[1].id: {"currency": "EUR"}}}
    assert failwell.resume(run.id, app=shop.app, **options).get() == "5 EUR"


def test_a_partial_runs_loop(shop):
    @shop.task
    def each(orders, currency):
        for item in failwell.each(orders, checkpoint=True):
            with item as order:
                shop.charge(order, "EUR" if order == 1 else currency)

    run = ended(shop, each.s([1, 2], "eur"))
    resume(shop, run, currency="USD")
    assert again(shop, run).state == "succeeded"
    assert shop.seen == [(1, "EUR"), (2, "eur"), (2, "USD")]


def test_odd_signatures(shop):
    @shop.task(typing=False)
    def odd(a, b=0, c=0, /, *rest, must, **options):
        return a, b, c, rest, must, options

    run = ended(shop, odd.s(1, extra=2))
    for values, why in (
        ({"c": 1}, "only by position"),
        ({"extar": 1}, "a, b, c, rest, must, extra"),
    ):
        with pytest.raises(failwell.CannotResume, match=why):
            resume(shop, run, **values)
    values = {"b": 2, "c": 3, "rest": [4, 5], "must": 6, "extra": 7}
    assert resume(shop, run, **values).get() == [1, 2, 3, [4, 5], 6, {"extra": 7}]


def test_refusals_change_nothing(shop):
    private = shop.task(lambda result, card=None: card, resumable=False)
    wrapped = chain(shop.charge.s().set(task_id="wrapped"), shop.add.s())
    wrapped.args = (1,)
    failing = shop.charge.s("eur").set(task_id="bad", link=wrapped)
    run = ended(shop, chain(shop.add.s(7), failing, private.s().set(task_id="private")))
    store = shop.app.failwell_context.store
    shop.app.conf.update(failwell_max_message_bytes=10_000)

    def stored():
        record = store.load(run.id)
        return record.version, record.fields, store.blobs(run.id, list(record.blobs))

    before = stored()
    for arguments, why in (
        ({"bad": {"currency": "EUR", "curency": 1}}, "no parameter 'curency'.*order, currency"),
        ({"bad": {"self": 1}}, "no parameter 'self'"),
        ({"bad": {"currency": object()}}, "serializer cannot carry"),
        ({"bad": {"currency": "x" * 10_000}}, "failwell_max_message_bytes"),
        ({"bad": {"order": private.s(card=CARD)}}, "resumable=False"),
        ({"private": {"card": CARD}}, "resumable=False"),
        ({"wrapped": {"currency": "EUR"}}, "from the group, chain or chord around it"),
        ({run.steps[0].id: {"numbers": [1]}}, r"no step that this resume runs.*charge\[bad\]"),
        ({"currency": "EUR"}, "must have the form"),
        (["bad"], "must have the form"),
    ):
        with pytest.raises(failwell.CannotResume, match=why):
            failwell.resume(run.id, arguments=arguments, app=shop.app)
    with pytest.raises(failwell.CannotResume, match="no step that this resume runs"):
        failwell.resume(run.id, done={"bad": 1}, arguments={"bad": {"order": 1}}, app=shop.app)
    assert (stored(), shop.app.AsyncResult("bad").state) == (before, "FAILURE")


def test_a_process_that_lacks_the_task_can_correct_only_by_keyword(shop):
    run = ended(shop, shop.charge.s(7, currency="eur"))
    shop.app.tasks.pop("charge")
    with pytest.raises(failwell.CannotResume, match="Import its task"):
        resume(shop, run, order=8)
    result = resume(shop, run, currency="EUR")
    shop.app.tasks["charge"] = shop.charge._get_current_object()
    assert result.get() == "7 EUR"


def test_secrets_and_masks_stay_hidden(shop):
    masked = shop.charge.s(CARD, currency="eur", password="old-secret").set(argsrepr="(<card>,)")
    run = ended(shop, masked)
    resume(shop, run, order=f"{CARD}-4", password="new-secret", currency="new-secret")
    resume(shop, again(shop, run), order=f"{CARD}-5", currency="EUR")
    run = again(shop, run)
    assert shop.seen[-1] == (f"{CARD}-5", "EUR")
    assert run.steps[0].arguments == "corrected from (<card>,), currency='EUR', password=***"
    assert "order from *** to ***, password from *** to ***" in run.history[0].detail
    stored = repr(shop.app.failwell_context.store.load(run.id))
    assert not any(hidden in stored for hidden in (CARD, "-secret"))


ID = UUID(int=7)


@pytest.mark.parametrize(
    ("old", "typed", "new"),
    [
        ("01234", "value=75001", "75001"),
        ("x", "value=null", "null"),
        ("x", "value=a=b.c", "a=b.c"),
        ("x", "value=", ""),
        (1, "value= 137", 137),
        (1.5, "value=2", 2.0),
        (False, "value=True", True),
        (Decimal(1), "value=19.90", Decimal("19.90")),
        (UUID(int=1), f"value={ID}", ID),
        (date(2020, 1, 1), "value=2030-01-02", date(2030, 1, 2)),
        (
            datetime.now(timezone.utc),
            "value=1970-01-01T00:00Z",
            datetime.fromtimestamp(0, timezone.utc),
        ),
        ([1], "value=[2, 3]", [2, 3]),
        (None, "value=137", 137),
        ("eur", "value = EUR", "EUR"),
        ("eur", "value= EUR", " EUR"),
        (None, "value=NaN", "NaN"),
        (None, "postcode=75001", "75001"),
        (None, "rate=2", 2.0),
        ("12", "value:=12", 12),
        (1, "value:=null", None),
        (1, "value=19.99", ValueError),
        (Decimal(1), "value=lots", ValueError),
        (1.5, "value=inf", ValueError),
        (True, "value=maybe", ValueError),
        ({"a": 1}, "value=[1]", ValueError),
        (None, "value={broken", ValueError),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_typed_value_keeps_its_parameters_type(shop, old, typed, new):
    @shop.task
    def take(value, postcode: "str | None" = None, rate=1.0):
        shop.seen.append({"value": value, "postcode": postcode, "rate": rate})

    shop.worker.fail(take)
    run = ended(shop, take.s(old))
    said = type_in(shop, "resume", run.id, "--set", typed, code=int(new is ValueError))
    if new is ValueError:
        assert ("value:=JSON" in said, again(shop, run).resumes) == (True, 0)
    else:
        again(shop, run)
        assert repr(shop.seen[0][typed.partition("=")[0].rstrip(": ")]) == repr(new)


def test_the_command_names_a_step_by_its_task_or_the_start_of_its_id(shop):
    run = ended(shop, shop.charge.s(7) | shop.charge.s("eur") | shop.echo.s())
    for bad in ("currency", "=EUR", "currency:=EUR"):
        assert "--set" in type_in(shop, "resume", run.id, "--set", bad, code=2)
    sets = ["currency=EUR", f"{run.steps[1].id[:8]}.currency=USD", "echo.value=done"]
    words = ("resume", run.id, *(f"--set={one}" for one in sets))
    assert "currency from not passed to 'EUR'" in type_in(shop, *words, "--dry-run")
    assert again(shop, run).resumes == 0
    type_in(shop, *words)
    assert again(shop, run).state == "succeeded"
    assert shop.seen[1:] == [(7, "EUR"), ("7 EUR", "USD"), "done"]
    assert "correct by " in type_in(shop, "show", run.id)


def test_a_cause_is_corrected_in_its_own_steps_only(shop):
    other = shop.task(lambda currency: shop.seen.extend([currency]))
    shop.worker.fail(other)
    runs = [ended(shop, shop.charge.s(1, "eur")), ended(shop, shop.charge.s(2, currency="eur"))]
    runs.append(ended(shop, group(shop.charge.s(3), shop.charge.s(4), other.s("gbp"))))
    cause = type_in(shop, "causes").splitlines()[1].split()[0]
    del shop.seen[:]
    words = ("resume", "--cause", cause, "--yes", "--set")
    assert "3 refused" in type_in(shop, *words, "curency=EUR", code=1)
    assert "giving each the same currency" in type_in(shop, *words, "currency=EUR")
    assert [again(shop, run).state for run in runs] == ["succeeded"] * 3
    assert {*shop.seen} == {(1, "EUR"), (2, "EUR"), (3, "EUR"), (4, "EUR"), "gbp"}


@pytest.mark.worker
@pytest.mark.expects_log("no errback ran")
@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_on_a_real_worker(servers, store):
    """Redis counts a chord's members, and PostgreSQL polls with a message of its own."""
    with Till(*servers(store)) as lab:
        lab.worker(pool="solo")
        case = lab.case()
        header = [case.task("convert", "a"), case.task("convert", "b", "eur")]
        run = lab.ended(chord(header, case.task("book", "eur")).delay())
        arguments = {step.id: {"currency": "EUR"} for step in run.steps[1:]}
        assert lab.resume(run.id, arguments=arguments).get(timeout=30, interval=0.05) == ["a", "b"]
        run = lab.ended(run.id)
        assert (run.state, case.names("book")) == ("succeeded", ["EUR"])
        assert case.names("convert") == ["EUR", "EUR", "eur"]
        assert [one.action for one in run.history] == ["correct", "resume"]
