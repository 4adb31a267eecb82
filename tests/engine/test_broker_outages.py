"""A broker that takes no message from a worker for a while."""

import pytest
from celery import chord, group

from failwell import allow_failure
from failwell.adapters.brokers.republishing import republish
from failwell.core.ticket import Ticket
from failwell.engine.step.orphans import saved_message
from lab import Lab
from support import Proxy, wait_for

pytestmark = [
    pytest.mark.worker,
    pytest.mark.expects_log("the result backend or the broker is away"),
]


@pytest.fixture
def lab(request, servers, redis_server):
    """Its worker publishes through ``lab.proxy``, and consumes directly."""
    broker, backend = servers(getattr(request, "param", "redis"))
    with Proxy(redis_server) as proxy, Lab(broker, backend) as lab:
        through = {
            "broker_write_url": proxy.through(broker),
            "broker_transport_options": {"max_retries": 1},
            "task_publish_retry": False,
        }
        if marker := request.node.get_closest_marker("mishap"):
            through["lab_mishap"] = marker.args[0]
        lab.proxy, lab.main = proxy, lab.worker(settings=through, args=["-Q", "celery"])
        yield lab


def test_a_step_that_could_not_send_its_successor_goes_on_when_it_is_back(lab):
    case = lab.case()
    lab.proxy.cut()
    result = (case.step("a") | case.step("b")).delay()
    wait_for(lambda: "is away" in lab.main.log())
    lab.proxy.heal()
    assert result.get(timeout=60) == "b(a())"
    assert case.names("start") == ["a", "b"]


def test_nor_does_it_run_again_with_acks_late_when_the_broker_has_missed_its_ack(lab):
    case, context = lab.case(), lab.app.failwell_context
    result = (case.step("a", task="late", gate="go") | case.step("b")).delay()
    case.wait_started("a")
    record = context.store.load(lab.report(result).id)
    [(step_key, state)] = record.step_states.items()
    message = context.payloads.decode_message(saved_message(context, record.head.id, step_key))
    lab.proxy.cut()
    case.open()
    wait_for(lambda: "is away" in lab.main.log())
    with lab.app.producer_or_acquire() as producer:
        ticket = Ticket(record.head.id, step_key, 0, state.nonce)
        republish(context.app, producer, message, ticket, context.namespace)
    wait_for(lambda: "is dropped" in lab.main.log() or len(case.names("start")) > 1)
    lab.proxy.heal()
    assert result.get(timeout=60) == "b(a())"
    assert case.names("start") == ["a", "b"]


@pytest.mark.mishap("fail_a_read_after_taking_over")
def test_it_goes_on_though_the_journal_is_away_as_a_worker_takes_it_up(lab):
    case = lab.case()
    lab.proxy.cut()
    result = (case.step("a") | case.step("b")).delay()
    wait_for(lambda: "A read failed." in lab.main.log())
    lab.proxy.heal()
    assert result.get(timeout=60) == "b(a())"
    assert (lab.ended(result).state, case.names("start")) == ("succeeded", ["a", "b"])


def test_a_skipped_step_passes_on_the_default_that_skipped_it(lab):
    case = lab.case()
    lab.worker(pool="solo", args=["-Q", "direct"])
    inner = allow_failure(case.step("b"), default="inner")
    first = case.step("X", "exception").set(queue="direct")
    lab.proxy.cut()
    result = (allow_failure(first | inner | case.step("c"), "outer") | case.step("d")).delay()
    wait_for(lambda: "is away" in lab.main.log())
    lab.proxy.heal()
    assert result.get(timeout=60) == "d(outer)"
    states = {"X": "failed", "b": "skipped", "c": "skipped", "d": "succeeded"}
    assert (case.states(lab.ended(result)), case.names("start")) == (states, ["X", "d"])


@pytest.mark.parametrize("lab", ["redis", "sqlite"], indirect=True)
def test_a_retry_and_a_chords_poll_wait_for_it(lab):
    case = lab.case()
    lab.proxy.cut()
    header = [case.step("X", "retries") | case.step("a")]
    result = chord(header, case.step("b")).on_error(case.errback()).delay()
    # The second time, it was the rescuer that could not send it.
    wait_for(lambda: lab.main.log().count(f"{case.id('X')}] has ended, but") > 1)
    if "sqlite" in lab.settings["result_backend"]:
        wait_for(lambda: "chord_unlock[" in lab.main.log())
    case.mend()
    lab.proxy.heal()
    assert result.get(timeout=60) == "b([a(X())])"
    run = lab.ended(result)
    assert [attempt.state for attempt in run.steps[0].attempts] == ["retried", "succeeded"]
    retries = [start["retries"] for start in case.events("start") if start["name"] == "X"]
    assert (run.state, retries, case.events("errback")) == ("succeeded", [0, 1], [])


@pytest.mark.mishap("lose_patience_early")
@pytest.mark.parametrize(("fault", "starts"), [(None, ["X", "b"]), ("retries", ["X", "X", "b"])])
def test_a_step_fails_if_it_stays_away_and_resumes_without_a_needless_repeat(lab, fault, starts):
    case = lab.case()
    lab.proxy.cut()
    result = (case.step("X", fault) | case.step("b")).on_error(case.errback()).delay()
    run = lab.ended(result)
    assert "is away" in lab.main.log()
    assert (run.state, run.cause.error.type) == ("failed", "OperationalError")
    assert len(case.events("errback")) == 1
    case.mend()
    lab.proxy.heal()
    assert lab.resume(result).get(timeout=30) == "b(X())"
    assert case.names("start") == starts


def test_a_chords_body_a_replacement_and_a_retry_that_does_not_throw_wait_for_it(lab):
    joined, allowed, replaced, retried = cases = [lab.case() for _ in range(4)]
    by = group(replaced.steps("st")) | replaced.task("step", name="b")
    workflows = [
        chord(joined.steps("st"), joined.step("b")) | joined.step("c"),
        chord([allow_failure(allowed.step("X", "exception"), 0)], allowed.step("b")),
        replaced.task("replace", name="r", by=by) | replaced.step("c"),
        retried.step("X", "retry_and_go_on"),
    ]
    lab.proxy.cut()
    results = [
        one.on_error(case.errback()).delay() for one, case in zip(workflows, cases, strict=True)
    ]
    store = lab.app.failwell_context.store

    def waits(result):
        attempts = store.load(lab.seen(result).id).attempts.values()
        return lab.report(result).state != "running" or any(one.deferred for one in attempts)

    wait_for(lambda: all(map(waits, results)))
    lab.proxy.heal()
    assert [lab.ended(one).state for one in results] == ["succeeded", "partial", *["succeeded"] * 2]
    assert [one.get(timeout=30) for one in results] == [
        "c(b([s(), t()]))",
        "b([0])",
        "c(b([s(), t()]))",
        "X()",
    ]
    assert [case.names("start") for case in cases] == [[*"bcst"], [*"Xb"], [*"bcst"], [*"XX"]]
    assert (replaced.names("replace"), [case.events("errback") for case in cases]) == (
        ["r"],
        [[]] * 4,
    )


@pytest.mark.mishap("lose_patience_early")
@pytest.mark.parametrize("lab", ["sqlite"], indirect=True)
def test_a_replacement_and_a_polls_body_fail_if_it_stays_away_and_then_resume(lab):
    replaced, polled = lab.case(), lab.case()
    lab.proxy.cut()
    first = replaced.task("replace", name="r", by=replaced.task("step", name="a"))
    results = [(first | replaced.step("b")).on_error(replaced.errback()).delay()]
    # Its first poll finds the member done, and so needs no broker to poll again.
    joined = chord([polled.step("a")], polled.step("b")).on_error(polled.errback())
    polled.app.backend.store_result(polled.id("a"), "a()", "SUCCESS")
    results.append(joined.delay())
    for case, result in zip((replaced, polled), results, strict=True):
        assert (lab.ended(result).state, len(case.events("errback"))) == ("failed", 1)
        assert case.result("b").state == "FAILURE"
    assert lab.main.log().count("has ended, but") >= 2
    lab.proxy.heal()
    assert [lab.resume(one).get(timeout=30) for one in results] == ["b(a())", "b([a()])"]


def retry_in_an_outage(case):
    case.wait("ready")
    case.lab.proxy.cut()
    case.open("away")


def test_a_member_that_was_added_before_a_waiting_retry_still_counts(lab):
    case = lab.case()
    result = chord([case.step("X", "retry_when_away")], case.step("b")).delay()
    retry_in_an_outage(case)
    wait_for(lambda: "is away" in lab.main.log())
    lab.proxy.heal()
    lab.seen(result, lambda run: case.states(run)["X"] == "succeeded")
    lab.app.control.add_consumer("slow")
    # Celery gives the new member the same place, so their ids decide the order.
    assert result.get(timeout=60) in ("b([X(), extra()])", "b([extra(), X()])")
    assert lab.ended(result).state == "succeeded"


def test_a_retry_whose_arguments_must_not_be_saved_fails_instead(lab):
    case = lab.case()
    result = case.step("X", "retry_when_away", secret="hunter2").delay()
    retry_in_an_outage(case)
    run = lab.ended(result)
    assert (run.state, run.cause.error.type) == ("failed", "Reject")
    store = lab.app.failwell_context.store
    saved = store.blobs(run.id, list(store.load(run.id).blobs))
    assert len(saved) == 1
    assert b"lab.unsaved" not in b"".join(saved.values())


@pytest.mark.mishap("lose_patience_early")
def test_an_inner_chord_that_could_not_send_its_body_resumes(lab):
    case = lab.case()
    inner = chord([case.step("a", gate="go")], case.step("b"))
    result = chord([inner, case.step("s")], case.step("c")).on_error(case.errback()).delay()
    lab.seen(result, lambda run: case.states(run).get("s") == "succeeded")
    lab.proxy.cut()
    case.open()
    assert (lab.ended(result).state, len(case.events("errback"))) == ("failed", 1)
    lab.proxy.heal()
    assert lab.resume(result).get(timeout=30) == "c([b([a()]), s()])"
    assert case.names("start") == ["a", "b", "c", "s"]
