"""``each`` on a real worker: partial runs and checkpoints."""

import os
import signal
import threading
from functools import partial

import pytest

import failwell
from apps.in_memory import build
from failwell.testing import Worker
from lab import Lab
from support import wait_for

pytestmark = [
    pytest.mark.worker,
    pytest.mark.expects_log(r"item \S+ failed: ItemError", r"items: \d+ succeeded"),
]


@pytest.fixture(scope="module", params=["redis", "sqlite"])
def lab(request, servers):
    with Lab(*servers(request.param)) as lab:
        lab.main = lab.worker(args=["-Q", "celery"])
        yield lab


def loop(case, behave, keys="abcd", task="loop", **options):
    return case.task(task, keys=list(keys), behave=behave, **options).set(task_id=case.id("loop"))


def visits(case):
    return [entry["name"] for entry in case.events("item")]


@pytest.mark.expects_log("stopped: user a revoked access")
def test_a_bad_item_costs_one_item_and_makes_the_run_partial(lab):
    case = lab.case()
    result = (loop(case, {"a": "stop", "b": "fail", "d": "fail"}) | case.step("next")).delay()
    assert result.get(timeout=30) == "next([1, 1, [b, d], 0])"
    run = lab.ended(result)
    assert (run.state, run.cause.state) == ("partial", "succeeded")
    assert run.cause.items == {"succeeded": 1, "stopped": 1, "failed": 2, "passed_over": 0}
    failed = [(item.key, item.error.message) for item in run.cause.failed_items]
    assert failed == [("b", "item b is bad"), ("d", "item d is bad")]
    with pytest.raises(failwell.CannotResume, match="checkpoint=True"):
        lab.resume(result)


@pytest.mark.expects_log("stopped: user a revoked access")
def test_resuming_a_partial_run_redoes_only_its_failed_items(lab):
    case = lab.case()
    workflow = loop(case, {"a": "stop", "c": "fail"}, checkpoint=True) | case.step("next")
    result = failwell.on_end(workflow, case.task("ended")).delay()
    value, stored = result.get(timeout=30), case.result("loop").get(timeout=30)
    lab.resume(result)
    assert [item.key for item in lab.ended(result).cause.failed_items] == ["c"]
    case.mend()
    assert lab.resume(result).get(timeout=30) == value
    assert lab.ended(result).state == "succeeded"
    assert (visits(case), case.names("start")) == (list("abcdcc"), ["next"])
    assert case.result("loop").get(timeout=30) == stored
    states = sorted(entry["summary"]["state"] for entry in case.wait("ended", 3))
    assert states == ["partial", "partial", "succeeded"]


def test_an_outage_fails_early_and_resumes(lab):
    case = lab.case()
    behave = {"*": "fail", "0": "fine", "1": "fine"}
    result = loop(case, behave, range(500), checkpoint=True).delay()
    with pytest.raises(failwell.TooManyFailures, match="20 items failed in a row") as caught:
        result.get(timeout=30)
    assert (str(caught.value.__cause__), len(visits(case))) == ("item 21 is bad", 22)
    case.mend()
    assert lab.resume(result).get(timeout=60) == [498, 0, [], 2]
    assert lab.ended(result).state == "succeeded"


@pytest.mark.parametrize(("checkpoint", "seen"), [(True, "abccd"), (False, "abcabcd")])
def test_a_retry_passes_through(lab, checkpoint, seen):
    case = lab.case()
    assert lab.ended(loop(case, {"c": "retry"}, checkpoint=checkpoint).delay()).state == "succeeded"
    assert visits(case) == list(seen)


def test_the_soft_time_limit_ends_the_task(lab):
    case = lab.case()
    result = loop(case, {"c": "hang"}, checkpoint=True).set(soft_time_limit=1).delay()
    assert lab.ended(result).cause.error.type == "SoftTimeLimitExceeded"
    case.mend()
    lab.resume(result).get(timeout=30)
    assert visits(case) == list("abccd")


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_killed_worker_repeats_only_the_item_in_hand(lab):
    case = lab.case()
    store = lab.app.failwell_context.store
    with lab.worker(pool="solo", args=["-Q", case.name]):
        result = loop(case, {"c": "hang"}, checkpoint=True).set(queue=case.name).delay()
        case.wait("item", 3)
        run_id = lab.seen(result).id

        def saved():
            chunks = [name for name in store.load(run_id).blobs if name.startswith("c:")]
            return b'"b"' in b"".join(store.blobs(run_id, chunks).values())

        wait_for(saved)
    assert lab.ended(result).cause.state == "lost"
    case.mend()
    lab.app.control.add_consumer(case.name)
    lab.resume(result, rerun_lost=True).get(timeout=30)
    assert visits(case) == list("abccd")


def end_partial_after_a_death(lab, case, settings):
    """The worker sees the process die, and closes the step in its place."""
    with lab.worker(concurrency=1, settings=settings, args=["-Q", case.name]):
        first = loop(case, {"b": "fail"}, checkpoint=True).set(queue=case.name)
        result = (first | case.step("next")).delay()
        run = lab.ended(result)
    assert "Its process died after it had succeeded" in str(run)
    assert (run.state, [item.key for item in run.steps[0].failed_items]) == ("partial", ["b"])
    return result


def test_a_process_that_dies_after_its_loop_has_returned_leaves_the_run_partial(lab):
    case = lab.case()
    settings = {"lab_mishap": "lose_a_process_before_closing", "worker_lost_wait": 0.1}
    result = end_partial_after_a_death(lab, case, settings)
    case.mend()
    lab.app.control.add_consumer(case.name)
    lab.resume(result)
    assert (lab.ended(result).state, visits(case)) == ("succeeded", list("abcdb"))


@pytest.mark.expects_log(r"The journal at .* is unreachable")
@pytest.mark.parametrize("how", ["spooled", "replayed", "unread"])
def test_failed_items_outlast_an_outage_and_the_death_of_their_process(lab, how):
    case = lab.case()
    settings = {"lab_unheard": how, "worker_lost_wait": 0.1}
    result = end_partial_after_a_death(lab, case, settings)
    case.mend()
    lab.resume(result)
    with lab.worker(pool="solo", args=["-Q", case.name]):
        assert (lab.ended(result).state, visits(case)) == ("succeeded", list("abcdb"))


@pytest.mark.parametrize(
    ("task", "keys", "behave", "first", "again"),
    [
        ("nested", "ab", {"ba": "fail"}, ["aa", "ab", "ba", "bb"], ["ba"]),
        ("in_plain_loop", "ab", {"bb": "fail"}, ["aa", "ab", "ba", "bb"], ["bb"]),
        ("twice", "ab", {"1a": "fail", "2b": "fail"}, ["1a", "1b", "2a", "2b"], ["1a", "2b"]),
        ("loop", "abab", {"b": "fail"}, list("abab"), list("bb")),
    ],
)
def test_several_loops_and_repeated_keys_keep_apart(lab, task, keys, behave, first, again):
    case = lab.case()
    options = {"checkpoint": True} if task == "loop" else {}
    result = loop(case, behave, keys, task, **options).delay()
    assert lab.ended(result).state == "partial"
    case.mend()
    lab.resume(result)
    assert (lab.ended(result).state, visits(case)) == ("succeeded", first + again)


def test_all_failed_keys_are_kept_but_not_all_errors(lab):
    case = lab.case()
    run = lab.ended(loop(case, {"*": "fail"}, range(300), max_failures=1000).delay())
    assert [item.key for item in run.cause.failed_items] == [str(n) for n in range(300)]
    assert len({item.error.message for item in run.cause.failed_items}) == 100


@pytest.mark.expects_log(r"is lost|stopped: user")
@pytest.mark.parametrize("lab", ["redis", "sqlite", "postgres"], indirect=True)
def test_a_running_loop_shows_its_progress_and_a_lost_one_keeps_it(lab):
    case = lab.case()
    result = loop(case, {"a": "stop", "b": "fail", "d": "hang"}, "abcde").delay()
    counts = {"succeeded": 1, "stopped": 1, "failed": 1, "passed_over": 0}
    run = lab.seen(result, lambda run: run.steps[0].items == counts)
    assert run.state == "running"
    assert "items so far: 3 (1 succeeded, 1 stopped, 1 failed)" in str(run)
    os.kill(case.events("item")[-1]["pid"], signal.SIGKILL)
    assert (lab.ended(result).cause.state, lab.report(result).cause.items) == ("lost", counts)
    case.mend()
    lab.resume(result, rerun_lost=True).get(timeout=30)
    assert lab.ended(result).steps[0].items["succeeded"] == 5


def test_a_loop_of_known_length_shows_its_total():
    shop = build()

    @shop.task(bind=True)
    def sync(self):
        for item in failwell.each([1, 2, 3]):
            with item as row:
                if row == 3:
                    wait_for(lambda: shop.report(self.request.id).steps[0].items)
                    return str(shop.report(self.request.id))
        return None

    shop.report = partial(failwell.report, app=shop.app)
    with Worker(shop.app):
        assert "items so far: 2 of 3 (2 succeeded)" in sync.delay().get()
    wait_for(lambda: "failwell_progress" not in {one.name for one in threading.enumerate()})
