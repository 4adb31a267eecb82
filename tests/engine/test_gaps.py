"""A gap in the journal, or a fault in failwell's own bookkeeping, is no proof of anything."""

import pytest
from celery import chord, group

import failwell
from failwell.store.interface import ALL
from lab import Lab
from support import Proxy, Worker, wait_for

pytestmark = [pytest.mark.worker, pytest.mark.expects_log("is unreachable")]


def swept(lab, run_id):
    """Waits until a sweep has had its chance to end a run."""
    marker = lab.case()
    marker.app = lab.new_app(install=False)
    # A group from a process without failwell is ended by a sweep alone.
    assert lab.ended(group([marker.step("m")], app=marker.app).delay()).state == "succeeded"
    return lab.report(run_id)


class TestASenderThatTheJournalHasNotHeardOf:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, servers, redis_server):
        """The worker of the queue ``far`` never reaches the journal."""
        url = redis_server.fresh()
        settings = {"failwell_backend": url, "failwell_lease": "1s"}
        with Proxy(redis_server) as proxy, Lab(*servers("redis"), **settings) as lab:
            lab.near = lab.worker(pool="threads", concurrency=3, args=["-Q", "celery"])
            proxy.freeze()  # As a Redis that pauses.
            lab.cut_off = {"failwell_backend": proxy.through(url)}
            (lab.folder / "far").mkdir()
            env = lab.environment(lab.cut_off) | {"TMPDIR": str(lab.folder / "far")}
            lab.enter_context(Worker("lab.app", env=env, pool="solo", args=["-Q", "far"]))
            yield lab

    @staticmethod
    def held_back(lab, step):
        """A step that waits in the broker until the test calls the function."""
        queue = f"later-{step.options['task_id']}"
        return step.set(queue=queue), lambda: lab.app.control.add_consumer(
            queue, destination=[lab.near.name]
        )

    def test_its_chord_is_not_failed_for_a_member_that_is_still_queued(self, lab):
        case = lab.case()
        late, release = self.held_back(lab, case.step("t"))
        by = chord([case.step("s"), late], case.task("step", name="b"))
        first = case.task("replace", name="r", by=by).set(task_id=case.id("r"), queue="far")
        result = first.on_error(case.errback()).delay()
        lab.seen(case.id("s"), lambda run: case.states(run)["s"] == "succeeded")
        assert swept(lab, case.id("s")).state == "running"
        release()
        assert result.get(timeout=30) == "b([s(), t()])"
        assert (lab.ended(case.id("s")).state, case.events("errback")) == ("succeeded", [])

    def test_its_group_has_not_succeeded_when_one_member_has(self, lab):
        case = lab.case()
        late, release = self.held_back(lab, case.step("X", "exception"))
        (case.step("a").set(queue="far") | group(case.step("s"), late)).delay()
        lab.seen(case.id("s"), lambda run: case.states(run)["s"] == "succeeded")
        assert swept(lab, case.id("s")).state == "running"
        release()
        assert lab.ended(case.id("s")).state == "failed"

    def test_its_chain_ends_with_its_last_step(self, lab):
        case = lab.case()
        result = (case.step("a").set(queue="far") | case.step("b") | case.step("c")).delay()
        run = lab.ended(result.id)
        assert (run.state, run.gaps) == ("succeeded", True)

    @pytest.mark.expects_log(r"item b failed", r"items: 1 succeeded", "raised unexpected")
    def test_what_it_got_only_partly_done_leaves_its_run_partial(self, lab):
        def loop(case, **options):
            step = case.task("loop", keys=["a", "b"], behave={"b": "fail"}, checkpoint=True)
            return step.set(task_id=case.id("X"), queue="far", **options)

        def allowed(case, **options):
            step = case.step("X", "exception").set(queue="far", **options)
            return failwell.allow_failure(step, default="none")

        def far(case):
            return case.step("f").set(queue="far")

        shapes = {
            "first": lambda case, x: x(case, ignore_result=True) | far(case) | case.step("s"),
            "last": lambda case, x: case.step("s") | x(case),
            "member": lambda case, x: far(case) | chord([x(case), case.step("g")], case.step("s")),
        }
        cases = {(name, x.__name__): lab.case() for name in shapes for x in (loop, allowed)}
        for (name, kind), case in cases.items():
            shapes[name](case, {"loop": loop, "allowed": allowed}[kind]).delay()
        for (name, kind), case in cases.items():
            run = lab.ended(case.id("s"), timeout=60)
            assert (run.state, run.cause and run.cause.id) == ("partial", case.id("X")), name
            failed = [item.key for item in run.cause.failed_items]
            assert (failed, run.cause.allowed) == ((["b"], False) if kind == "loop" else ([], True))

    def test_a_chord_whose_failed_member_goes_unrecorded_has_failed(self, lab):
        case = lab.case()
        header = [case.step("X", "exception").set(queue="far"), case.step("s", gate="go")]
        (case.step("a").set(queue="far") | chord(header, case.step("b"))).delay()
        wait_for(lambda: case.result("b").state == "FAILURE")
        case.open()
        assert lab.ended(case.id("s"), timeout=60).state == "failed"


def test_a_group_that_was_published_in_an_outage_ends_once_and_truly(servers, redis_server):
    url = redis_server.fresh()
    with Proxy(redis_server) as proxy, Lab(*servers("redis"), failwell_backend=url) as lab:
        lab.worker(pool="threads", args=["-Q", "celery"])
        proxy.cut()
        case = lab.case()
        case.app = lab.new_app(failwell_backend=proxy.through(url))
        members = [case.step("s"), case.step("X", "exception").set(queue="later")]
        failwell.on_end(group(members, app=case.app), case.task("ended")).delay()
        [head] = wait_for(lambda: lab.app.failwell_context.store.tagged([ALL]))
        lab.seen(head.id, lambda run: case.states(run)["s"] == "succeeded")
        assert swept(lab, head.id).state == "running"
        proxy.heal()
        lab.app.control.add_consumer("later")
        assert [call["summary"]["state"] for call in case.wait("ended")] == ["failed"]


def test_a_step_that_started_in_time_unseen_is_not_taken_for_expired(servers):
    with Lab(*servers("rabbitmq+redis"), failwell_lease="1s") as lab:
        lab.worker(pool="threads", args=["-Q", "celery"])
        lab.worker(install=False, pool="threads", args=["-Q", "plain"])
        case, dropped = lab.case(), lab.case()
        slow = case.step("X", gate="go").set(queue="plain", expires=4)
        result = (case.step("a") | slow).on_error(case.errback()).delay()
        case.wait_started("X")
        lost = (dropped.step("a") | dropped.step("X").set(queue="nobody", expires=5)).delay()
        assert lab.ended(lost).cause.error.message.startswith("expired")
        case.open()
        assert (lab.ended(result).state, case.events("errback")) == ("succeeded", [])


def test_a_step_that_ran_unseen_and_keeps_no_result_is_not_taken_for_expired(servers):
    with Lab(*servers("rabbitmq+redis"), failwell_lease="1s") as lab:
        lab.worker(pool="threads", args=["-Q", "celery"])
        lab.worker(install=False, pool="threads", args=["-Q", "plain"])
        case, dropped = lab.case(), lab.case()
        silent = case.step("X", task="silent").set(queue="plain", expires=4)
        result = (case.step("a") | silent).on_error(case.errback()).delay()
        case.wait("done", 2)
        lost = (dropped.step("a") | dropped.step("X").set(queue="nobody", expires=6)).delay()
        assert lab.ended(lost).cause.error.message.startswith("expired")
        assert (lab.report(result).state, case.events("errback")) == ("running", [])


def test_a_result_that_cannot_be_read_after_ignore_is_no_failure(servers):
    with Lab(*servers("redis")) as lab:
        lab.worker(pool="solo", settings={"lab_mishap": "fail_reads_of_results"})
        case = lab.case()
        result = case.step("X", "ignore").on_error(case.errback()).delay()
        run = lab.ended(result)
        assert (run.state, run.gaps, case.events("errback")) == ("stopped", True, [])


@pytest.mark.expects_log("Could not ", "runs without the journal", "The journal missed the end")
class TestAFaultOfOurOwn:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, servers):
        with Lab(*servers("redis"), failwell_lease="1s") as lab:
            lab.own = lab.worker(concurrency=1, settings={"lab_mishap": "break_bookkeeping"})
            yield lab

    @pytest.mark.parametrize("shape", ["chain", "chord", "retry", "replace", "failure"])
    @pytest.mark.parametrize(
        "point", ["before claiming", "before ticketing", "after publishing", "before closing"]
    )
    def test_it_never_reaches_the_workflow(self, lab, point, shape):
        case = lab.case()
        first, starts, value = {
            "chain": (case.step("a"), ["a"], "z(a())"),
            "chord": (group(case.steps("st")), ["s", "t"], "z([s(), t()])"),
            "retry": (case.step("a", "retry_once"), ["a", "a"], "z(a())"),
            "replace": (
                case.task("replace", name="r", by=case.task("step", name="a")),
                ["a"],
                "z(a())",
            ),
            "failure": (case.step("a") | case.step("X", "exception"), ["X", "a"], None),
        }[shape]
        lab.diary.set("break", point)
        result = (first | case.step("z")).on_error(case.errback()).delay()
        if value:
            assert result.get(timeout=30) == value
        else:
            case.wait("errback")
        lab.case().step("probe").delay().get(timeout=30)
        assert not lab.diary.is_set("break", point)
        assert case.names("start") == starts + ["z"] * bool(value)
        assert len(case.events("errback")) == (value is None)
        assert f"a fault of our own {point}" in lab.own.log()
