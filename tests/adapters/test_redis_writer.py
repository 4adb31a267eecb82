"""What failwell writes into the Redis result backend is what Celery would have written."""

import pytest
from celery import Celery, states
from celery.app.task import Context

from failwell.adapters.results.redis_writer import Writer


@pytest.mark.parametrize("state", sorted(states.ALL_STATES))
@pytest.mark.parametrize("fields", [{}, {"group": "group", "parent_id": "parent"}], ids=len)
def test_a_result_has_celerys_fields(redis_server, state, fields):
    with Celery("shop", backend=redis_server.fresh(), set_as_current=False) as app:
        backend, request = app.backend, Context(id="own", **fields)
        value = KeyError("card") if state in states.EXCEPTION_STATES else [1, "é"]
        key, stored = backend.get_key_for_task("own"), []
        for store in (backend._store_result, Writer(backend, enabled=True).store):
            store("own", backend.encode_result(value, state), state, "trace", request=request)
            meta = backend.decode(backend.client.get(key))
            stored.append(meta | {"date_done": bool(meta["date_done"])})
            backend.client.delete(key)
    assert stored[1] == stored[0]
