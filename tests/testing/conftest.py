import pytest

from apps.in_memory import build
from failwell.testing import Worker


@pytest.fixture
def shop():
    return build()


@pytest.fixture
def worker(shop):
    with Worker(shop.app) as worker:
        yield worker
