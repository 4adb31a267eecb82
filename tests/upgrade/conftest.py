import pytest

from upgrade import release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return release.extract(tmp_path_factory.mktemp("released"))
