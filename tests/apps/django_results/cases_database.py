"""RabbitMQ and django-celery-results, with no Redis: the journal shares Django's database."""

from functools import partial

import pytest
from celery import chord
from celery.exceptions import WorkerLostError
from django.db import connection, transaction

import failwell
from apps.django_results.rig import django_lab
from lab.matrix import Matrix, Outcomes
from support import wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def lab():
    with django_lab(failwell_lease="2s") as lab:
        lab.main_worker = lab.worker(args=["-Q", "celery"])
        yield lab


@pytest.fixture(autouse=True)
def show_the_workers_log(lab):
    before = len(lab.main_worker.log())
    yield
    print(lab.main_worker.log()[before:][-20_000:])


def notes(case):
    from apps.django_results.models import Note

    return "".join(sorted(Note.objects.filter(case=case.name).values_list("text", flat=True)))


def query(sql, *values):
    with connection.cursor() as cursor:
        cursor.execute(sql, values or None)
        return cursor.fetchall()


def test_the_journal_is_in_djangos_database(lab):
    run = lab.ended(lab.case().step("a").delay())
    assert query("SELECT 1 FROM failwell_runs WHERE run = %s AND state = 'succeeded'", run.id)


def test_a_run_is_started_from_a_transaction(lab):
    case = lab.case()
    start = partial(failwell.start, case.step("a"), key=case.name)
    with transaction.atomic():
        if connection.vendor == "sqlite":
            with pytest.raises(failwell.JournalUnavailable, match="on_commit"):
                start()
        else:
            start()
        transaction.on_commit(start)
    assert (lab.ended(case.name).state, case.names("start")) == ("succeeded", ["a"])


def test_every_shape_ends_and_resumes(lab):
    matrix = Matrix(lab, ["exception"])
    for cell in [*matrix.healthy.values(), *matrix.cells.values()]:
        cell.submit()
    for cell, error in Outcomes(matrix).errors.items():
        raise AssertionError(cell) from error


def test_a_cleanup_spares_the_members_of_a_chord_that_waits(lab):
    case, app = lab.case(), lab.new_app(result_expires=1)
    result = chord([case.step("s"), case.step("t", gate="go")], case.step("b")).delay()
    case.wait("after_return")
    lab.ended(case.step("a").delay())
    wait_for(lambda: app.backend.cleanup() or app.AsyncResult(case.id("a")).state == "PENDING")
    case.open()
    assert result.get(60, interval=0.02) == "b([s(), t()])"


def test_a_tasks_rollback_leaves_the_journal_alone(lab):
    case = lab.case()
    group_id = case.task("send_and_roll_back").delay().get(60, interval=0.02)
    assert [step.state for step in lab.ended(group_id).steps] == ["succeeded"] * 2
    assert "unreachable" not in lab.main_worker.log()
    assert notes(case) == ""


def test_a_tasks_rollback_leaves_the_state_of_its_retry_alone(lab):
    result = lab.app.signature("lab.retry_in_a_transaction").delay()
    wait_for(lambda: f"[{result.id}] retry:" in lab.main_worker.log())
    assert (result.state, repr(result.result)) == ("RETRY", "ValueError('locked')")


@pytest.mark.expects_log(r"write_notes\S+ item [bc] (failed|stopped)", r"items: \d+ succeeded")
@pytest.mark.parametrize(
    ("around", "fault", "kept", "again"),
    [
        ("body", "item", "ac", "b"),
        ("body", "query", "ac", "b"),
        ("body", "after", "abc", ""),
        ("body", "set_rollback", "ac", "b"),
        ("body", "stop", "ac", "b"),
        ("loop body", "stop", "ac", "b"),
        ("loop", "after", "", "abc"),
        ("loop", "query", "", "abc"),
        ("loop body", "item", "ac", "b"),
        ("loop body", "after", "", "abc"),
        ("with", "query", "ac", "b"),
        ("with", "set_rollback", "ac", "b"),
    ],
)
def test_an_item_that_was_rolled_back_runs_again(lab, around, fault, kept, again):
    case = lab.case()
    result = case.task("write_notes", folder=str(lab.folder), around=around, fault=fault).delay()
    assert lab.ended(result).state != "succeeded"
    assert notes(case) == kept
    case.mend()
    lab.resume(result)
    assert lab.ended(result).state == "succeeded"
    assert "".join(entry["name"] for entry in case.events("item")) == "abc" + again
    assert notes(case) == "abc"


@pytest.mark.expects_log(r"write_notes\S+ item [bc] (failed|stopped)", r"items: \d+ succeeded")
@pytest.mark.parametrize("around", ["with", "loop"])
def test_a_transaction_outside_the_item_keeps_a_failed_items_writes(lab, around):
    case = lab.case()
    result = case.task("write_notes", folder=str(lab.folder), around=around, fault="item").delay()
    assert [item.key for item in lab.ended(result).steps[0].failed_items] == ["b"]
    assert notes(case) == "abc"


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_work_outside_a_task_keeps_no_django_connection(lab):
    """A worker's main process stores a lost child's result, and its upkeep a lost worker's."""
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
    first, second = lab.case(), lab.case()
    assert lab.ended(first.step("X", "kill_child").delay()).cause.state == "lost"
    doomed = lab.worker(pool="solo", args=["-Q", "doomed"])
    hung = (first.step("Y", "hang").set(queue="doomed") | first.step("b")).delay()
    first.wait_started("Y")
    assert query(f"SELECT pg_terminate_backend(pid) {others}")
    doomed.kill()
    for result in (hung, (second.step("X", "kill_child") | second.step("b")).delay()):
        assert lab.ended(result).cause.state == "lost"
        with pytest.raises(WorkerLostError):
            result.get(60, interval=0.02)
    djangos = f"SELECT pid {others} AND application_name = 'django'"
    wait_for(lambda: not query(djangos), 20, "Django's connections to close")
