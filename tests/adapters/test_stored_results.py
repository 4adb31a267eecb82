"""What is stored for a step is what it would have stored, and nothing depends on that store."""

import time
import uuid

import pytest
from celery import Celery, chord
from celery.exceptions import ChordError

import failwell
from failwell.adapters.results import results_in
from failwell.engine.results import bare_context
from lab import Lab

WEST, EAST = "America/Los_Angeles", "Asia/Tokyo"


def job_lab(redis_server, folder, **settings):
    backend = f"apps.strict_backends.backends:JobBackend+sqlite:///{folder}/results.db?timeout=60"
    url = redis_server.fresh()
    lab = Lab(url, backend, failwell_backend=url, result_extended=True, **settings)
    lab.jobs = lab.app.backend.diary
    return lab


@pytest.fixture(scope="module")
def lab(redis_server, tmp_path_factory):
    with job_lab(redis_server, tmp_path_factory.mktemp("jobs"), timezone=WEST) as lab:
        settings = {"imports": ["apps.strict_backends.tasks", "apps.strict_backends.impatient"]}
        lab.main = lab.worker(settings=settings, concurrency=1, args=["-Q", "celery"])
        lab.patience = 45
        yield lab


@pytest.fixture(scope="module")
def postgres_lab(servers):
    with Lab(*servers("postgres"), timezone=EAST) as lab:
        lab.worker(settings={"imports": ["apps.strict_backends.tasks"]}, concurrency=1)
        lab.patience = 45
        yield lab


def row(case, step):
    return case.lab.jobs.read(case.id(step), "row")[-1]


def job(case, name, fault=None, **options):
    step = case.step(name, fault, password="hunter2")
    return step.set(job_user="ada", job_is_sensitive=True, **options)


@pytest.mark.worker
class TestJobRows:
    @pytest.mark.expects_log("is lost")
    def test_a_lost_step_and_those_it_skips_keep_their_properties(self, lab):
        case = lab.case()
        doomed = lab.worker(pool="solo", args=["-Q", "doomed"])
        result = (job(case, "X", "hang", queue="doomed") | job(case, "b")).delay()
        case.wait_started("X")
        doomed.kill()
        assert lab.ended(result).cause.state == "lost"
        for step, queue in (("X", "doomed"), ("b", "celery")):
            seen = [row(case, step)[name] for name in ("state", "user", "arguments", "queue")]
            assert seen == ["FAILURE", "ada", None, queue]
        assert row(case, "X")["worker"].endswith("@test")

    @pytest.mark.expects_log("is lost")
    def test_a_loss_leaves_an_ending_that_the_app_has_stored(self, lab):
        """As when a user cancels the job of a dead worker."""
        case, backend = lab.case(), lab.app.backend
        doomed = lab.worker(pool="solo", args=["-Q", "doomed"])
        workflow = job(case, "X", "hang", queue="doomed") | job(case, "b")
        result = workflow.on_error(case.errback()).delay()
        case.wait_started("X")
        backend.mark_as_revoked(case.id("X"), "by ada", bare_context(case.id("X")))
        doomed.kill()
        assert lab.ended(result).cause.state == "lost"
        assert [row(case, step)["state"] for step in "Xb"] == ["REVOKED", "FAILURE"]
        assert len(case.events("errback")) == 1

    def test_a_backend_that_cannot_forget_resumes(self, lab):
        case = lab.case()
        result = chord([job(case, "X", "exception"), job(case, "s")], job(case, "b")).delay()
        assert lab.ended(result).state == "failed"
        case.mend()
        assert lab.resume(result).get(timeout=30) == "b([X(), s()])"
        for step in "Xb":
            rows = lab.jobs.read(case.id(step), "row")
            assert [one["state"] for one in rows[-2:]] == ["PENDING", "SUCCESS"]
            assert {(one["user"], one["arguments"]) for one in rows} == {("ada", None)}

    def test_a_resume_that_the_backend_refuses_changes_nothing(self, lab):
        case = lab.case()
        result = failwell.on_end(job(case, "X", "exception"), case.task("ended")).delay()
        before = lab.ended(result)
        case.wait("ended")
        lab.jobs.set(case.id("X"), "refused")
        with pytest.raises(failwell.CannotResume, match="may not be written"):
            lab.resume(result, done={case.id("X"): "by hand"})
        after = lab.report(result)
        assert (str(after), after.resumes, case.result("X").state) == (str(before), 0, "FAILURE")
        (lab.jobs.folder / f"{case.id('X')}.refused").unlink()
        case.mend()
        assert lab.resume(result).get(timeout=30) == "X()"
        assert [one["summary"]["state"] for one in case.wait("ended", 2)] == ["failed", "succeeded"]

    def test_a_cancel_stores_with_a_whole_request(self, lab):
        case = lab.case()
        result = (job(case, "X", countdown=3600) | job(case, "b")).delay()
        lab.seen(result)
        assert lab.cancel(result)
        assert lab.ended(result).state == "cancelled"
        assert [row(case, step)["user"] for step in "Xb"] == ["ada", "ada"]


@pytest.mark.worker
class TestRefusedResults:
    @pytest.mark.parametrize("text", ["a\0b", "a\udc80b"], ids=["nul", "surrogate"])
    def test_an_exception_that_postgresql_cannot_hold_as_text(self, postgres_lab, text):
        case = postgres_lab.case()
        first = case.step("X", task="raise_text", text=text)
        result = (first | case.step("b")).on_error(case.errback()).delay()
        assert postgres_lab.ended(result).state == "failed"
        assert [case.result(step).state for step in "Xb"] == ["FAILURE", "FAILURE"]
        assert (case.result("X").result.args, len(case.events("errback"))) == ((text,), 1)
        assert "in raise_text" in case.result("X").traceback

    @pytest.mark.expects_log("Could not store the result")
    @pytest.mark.parametrize("how", ["refused", "no-column"])
    def test_nothing_else_depends_on_one_result(self, lab, how):
        """Each error's class is called OperationalError, and neither is an outage."""
        case = lab.case()
        lab.jobs.set(case.id("X"), how)
        lab.jobs.set(case.id("a"), how)
        member = case.step("X", "exception").on_error(case.errback(name="own"))
        header = [member | case.step("z") | case.step("a"), case.step("s")]
        result = chord(header, case.step("b").on_error(case.errback(name="chord"))).delay()
        assert lab.ended(result).state == "failed"
        assert [case.result(step).state for step in "zb"] == ["FAILURE", "FAILURE"]
        assert isinstance(case.result("b").result, ChordError)
        assert case.names("errback") == ["chord", "own"]
        assert f"{case.id('X')}] has ended, but" not in lab.main.log()

    @pytest.mark.expects_log("is away", "Could not pass on the end")
    def test_an_ending_is_not_put_off_for_ever(self, lab):
        case = lab.case()
        lab.jobs.set(case.id("X"), "away")
        result = case.step("X", "exception").on_error(case.errback()).delay()
        assert lab.ended(result).cause.error.type == "Boom"
        assert f"{case.id('X')}] has ended, but" in lab.main.log()
        assert len(case.events("errback")) == 1

    @pytest.mark.expects_log("Could not pass on the end")
    def test_an_allowed_failure_whose_default_goes_nowhere_counts(self, lab):
        case = lab.case()
        step = failwell.allow_failure(case.step("X", "exception"), default=0)
        unsendable = case.step("b").set(compression="no such method")
        result = (step | unsendable).on_error(case.errback()).delay()
        assert lab.ended(result).state == "failed"
        assert (case.result("b").state, len(case.events("errback"))) == ("FAILURE", 1)

    @pytest.mark.expects_log("Could not (read|store) the result of")
    def test_a_loss_does_not_depend_on_reading_a_result(self, lab):
        case = lab.case()
        lab.jobs.set(case.id("X"), "unreadable")
        workflow = (case.step("X", "kill_child") | case.step("b")).on_error(case.errback())
        result = failwell.on_end(workflow, case.task("ended")).delay()
        case.wait("ended")
        assert lab.ended(result).cause.state == "lost"
        assert (case.result("b").state, len(case.events("errback"))) == ("FAILURE", 1)

    def test_a_failure_stored_by_hand_stays_as_written(self, lab):
        case = lab.case()
        lab.ended(case.step("X", "stored_failure").delay())
        plain = lab.new_app(install=False).backend
        plain.meta_from_decoded = lambda meta: meta
        assert plain.get_task_meta(case.id("X"))["result"] == {"reason": "x"}
        with pytest.raises(failwell.TaskFailed) as caught:
            case.result("X").get(timeout=5)
        assert caught.value.meta == {"reason": "x"}


@pytest.mark.worker
class TestDeathAfterSuccess:
    def test_west_of_utc_it_has_succeeded(self, lab):
        case = lab.case()
        result = case.step("dies").on_error(case.errback()).delay()
        assert (lab.ended(result).state, case.events("errback")) == ("succeeded", [])

    def test_it_has_succeeded_though_the_clock_stepped_back(self, postgres_lab):
        case = postgres_lab.case()
        ahead = case.step("a", task="set_clock", ahead=120)
        result = (ahead | case.step("dies", task="set_clock", ahead=0)).on_error(case.errback())
        result = result.delay()
        assert (postgres_lab.ended(result).state, case.events("errback")) == ("succeeded", [])


@pytest.mark.parametrize("zone", [WEST, EAST])
@pytest.mark.parametrize("database", ["sqlite", "postgres", "postgres in that zone"])
def test_a_results_time_is_read_in_its_own_zone(request, tmp_path, database, zone):
    url = f"sqlite:///{tmp_path}/results.db"
    if database != "sqlite":
        url = request.getfixturevalue("postgres_server").fresh()
        url += f"?options=-cTimeZone%3D{zone}" if database != "postgres" else ""
    with Celery(broker="memory://", backend=f"db+{url}", set_as_current=False) as app:
        app.conf.timezone = "Europe/Paris" if "that zone" in database else zone
        step, before = uuid.uuid4().hex, int(time.time() * 1000)
        app.backend.store_result(step, 1, "SUCCESS")
        stored = results_in(app.backend).read(step)
    assert stored.stored_since(before)
    assert not stored.stored_since(before + 600_000)
