"""A chord's poll on PostgreSQL reads its members in pages, and sees what Celery would have seen."""

import json
import random

import pytest
import sqlalchemy as sa
from celery import Celery, states
from celery.backends.database import DatabaseBackend

import failwell
from failwell.context import AppContext
from failwell.engine.step.chords import join_of

pytestmark = pytest.mark.skipif(
    not hasattr(DatabaseBackend, "_query_task"), reason="This Celery reads each member itself."
)
IDS = [f"m{number}" for number in range(40)]


@pytest.fixture(scope="module")
def app(postgres_server):
    url = postgres_server.fresh()
    app = Celery(broker="memory://", backend=f"db+{url}", set_as_current=False)
    app.conf.failwell_backend = "off"
    failwell.install(app)
    app.backend.get_state("none")
    engine = sa.create_engine(url)
    app.backend.ResultSession = sa.orm.sessionmaker(engine)
    app.queries = []
    sa.event.listen(engine, "before_cursor_execute", lambda *call: app.queries.append(call[2]))
    yield app
    engine.dispose()


def polling(app, ids):
    header = [app.AsyncResult(one).as_tuple() for one in ids]
    header.insert(3, app.GroupResult("inner", [app.AsyncResult("nested")]).as_tuple())
    return join_of(
        AppContext.of(app), "group", app.signature("body"), json.loads(json.dumps(header))
    )


def read(app, ids):
    return [repr(app.backend.get_task_meta(one, cache=False)) for one in ids]


def test_successes_take_few_queries(app):
    for one in IDS:
        app.backend.store_result(one, {"of": one}, states.SUCCESS)
    plain = read(app, IDS)
    app.queries.clear()
    with polling(app, IDS):
        assert read(app, IDS) == plain
    assert len(app.queries) == 7


def test_members_in_any_state_read_as_in_celery(app):
    pick, ids = random.Random(2).choice, [f"any-{one}" for one in IDS]
    values = {"SUCCESS": [1, None], "FAILURE": KeyError("k"), "STARTED": {"pid": 1}, "": None}
    for one in ids:
        if state := pick(["SUCCESS", *values]):
            app.backend.store_result(one, values[state], state)
    plain = read(app, ids)
    with polling(app, ids):
        assert read(app, ids) == plain


def test_nothing_that_a_poll_read_ahead_outlasts_it(app):
    ids = [f"gone-{one}" for one in IDS[:4]]
    for one in ids:
        app.backend.store_result(one, 1, states.SUCCESS)
    with polling(app, ids):
        read(app, ids[:3])
    app.backend.forget(ids[3])
    with polling(app, ids):
        assert app.backend.get_state(ids[3]) == states.PENDING
