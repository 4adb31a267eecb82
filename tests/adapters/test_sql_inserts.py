"""A step's result on PostgreSQL takes one statement, and is the row that Celery would have made."""

import pytest
import sqlalchemy as sa

from lab import Lab

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module", params=[False, True], ids=["postgres", "postgres-extended"])
def lab(request, servers):
    with Lab(*servers("postgres"), timezone="Asia/Tokyo", result_extended=request.param) as lab:
        for install in (False, True):
            lab.worker(install, concurrency=1, args=["-Q", f"installed-{install}"])
        yield lab


def rows(lab, case):
    """By step, with the transaction's command that wrote each: 0 if it was the first."""
    engine = sa.create_engine(lab.app.backend.url, poolclass=sa.NullPool)
    with engine.connect() as connection:
        query = sa.text("SELECT cmin::text, * FROM celery_taskmeta WHERE task_id LIKE :case")
        found = connection.execute(query, {"case": f"{case.name}%"}).mappings().all()
    return {row["task_id"].removeprefix(case.name)[1:]: dict(row) for row in found}


def test_the_rows_are_celerys_own(lab):
    case, stored = lab.case(), []
    for install in (False, True):
        a, b = (one.set(queue=f"installed-{install}") for one in case.steps("ab"))
        workflow = a | b
        workflow.stamp(order="17")
        result = workflow.delay()
        result.get(timeout=lab.patience, interval=0.05)
        result.parent.get(timeout=lab.patience, interval=0.05)
        stored.append(rows(lab, case))
        if install:
            assert lab.ended(result).state == "succeeded"
        result.forget()
    plain, ours = stored
    assert plain.keys() == ours.keys() == {"a", "b"}
    for step in "ab":
        assert (plain[step].pop("cmin"), ours[step].pop("cmin")) == ("1", "0")
        later = ours[step].pop("date_done") - plain[step].pop("date_done")
        assert 0 < later.total_seconds() < 600
        for row in (plain[step], ours[step]):
            assert row.pop("id")
            row.update({name: bool(row[name]) for name in row.keys() & {"worker", "queue"}})
        assert ours[step] == plain[step]


def test_a_row_that_is_there_is_left_to_celery(lab):
    case = lab.case()
    lab.app.backend.store_result(case.id("a"), {"done": 0}, "WAITING")
    before = rows(lab, case)["a"]
    result = case.step("a").apply_async(queue="installed-True")
    assert result.get(timeout=lab.patience, interval=0.05)
    after = rows(lab, case)["a"]
    assert (after["id"], after["status"]) == (before["id"], "SUCCESS")


def test_a_table_with_no_unique_ids_gets_no_second_row(lab):
    """A table that is partitioned by date cannot have the constraint."""
    case, engine = lab.case(), sa.create_engine(lab.app.backend.url, poolclass=sa.NullPool)
    lab.app.backend.store_result(case.id("a"), None, "SENT")

    def alter(how):
        with engine.begin() as connection:
            connection.execute(sa.text(f"ALTER TABLE celery_taskmeta {how}"))

    alter("DROP CONSTRAINT celery_taskmeta_task_id_key")
    try:
        result = case.step("a").apply_async(queue="installed-True")
        assert lab.ended(result).state == "succeeded"
        assert result.state == "SUCCESS"
    finally:
        case.result("a").forget()
        alter("ADD UNIQUE (task_id)")


def test_a_step_that_has_stored_its_progress_uses_up_one_id(lab):
    """The table's ids are of 32 bits, and an insert that meets a row takes one all the same."""
    case = lab.case()
    steps = case.step("a", "progress"), case.step("b")
    for step in steps:
        step.apply_async(queue="installed-True").get(timeout=lab.patience, interval=0.05)
    stored = rows(lab, case)
    assert stored["b"]["id"] == stored["a"]["id"] + 1
