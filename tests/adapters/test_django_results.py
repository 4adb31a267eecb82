"""django-celery-results as the result backend. The cases themselves are in ``apps``."""

import pytest

from apps.django_results import run_cases

pytestmark = [pytest.mark.worker, pytest.mark.timeout(500)]


def test_the_matrix(redis_server, postgres_server):
    run_cases(
        "matrix",
        DJANGO_LAB_BROKER=redis_server.fresh(),
        DJANGO_LAB_DATABASE=postgres_server.fresh(),
    )


def test_rabbitmq_with_the_journal_in_postgresql(rabbitmq_server, postgres_server):
    database = postgres_server.fresh()
    run_cases("database", DJANGO_LAB_BROKER=rabbitmq_server.fresh(), DJANGO_LAB_DATABASE=database)


def test_rabbitmq_with_the_journal_in_sqlite(rabbitmq_server, tmp_path):
    urls = {
        "DJANGO_LAB_BROKER": rabbitmq_server.fresh(),
        "DJANGO_LAB_DATABASE": f"sqlite://{tmp_path}/db",
    }
    run_cases("database", "-k", "not keeps_no_django_connection", **urls)


def test_tenants_and_local_times(redis_server, postgres_server, tmp_path):
    urls = {
        "DJANGO_LAB_BROKER": redis_server.fresh(),
        "DJANGO_LAB_DATABASE": postgres_server.fresh(),
    }
    project = {
        "DJANGO_SETTINGS_MODULE": "apps.multi_tenant.settings",
        "TENANTS_FOLDER": str(tmp_path),
    }
    run_cases("tenants", **urls, **project)
