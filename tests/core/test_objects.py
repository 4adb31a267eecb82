"""What a report shows of an argument that is an object."""

import subprocess
import sys
from dataclasses import dataclass, field

import pydantic
import pytest
from celery import Celery

import failwell
from failwell.testing import Worker

SECRET = "Zq7hunter2Xw"


@dataclass
class Line:
    product: str
    count: int = 1


@dataclass(slots=True)
class Order:
    number: int
    lines: list
    password: str = SECRET
    note: str = field(default="private", repr=False)


@dataclass
class ApiKey:
    value: str


class Customer(pydantic.BaseModel):
    email: str
    login: pydantic.SecretStr = pydantic.SecretStr(SECRET)
    api_key: str = SECRET
    birthday: str = pydantic.Field("private", repr=False)


class Plain:
    def __init__(self):
        self.value = "private"


@pytest.fixture(scope="module")
def step():
    app = Celery("objects", broker="memory://", backend="cache+memory://", set_as_current=False)
    failwell.install(app)
    app.conf.update(task_serializer="pickle", accept_content=["pickle", "json"])

    @app.task(name="call", shared=False)
    def call(value):
        raise RuntimeError(f"{getattr(value, 'password', '')} is wrong")

    def step(value, **options):
        result = call.apply_async((value,), **options)
        worker.drain()
        return failwell.report(result, app=app).steps[0]

    with Worker(app) as worker:
        yield step


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (Line("tea"), "Line(product='tea', count=1)"),
        (
            Order(7, [Line("tea", 2)]),
            "Order(number=7, lines=[Line(product='tea', count=2)], password=***)",
        ),
        (Customer(email="a@b.org"), "Customer(email='a@b.org', login=<SecretStr>, api_key=***)"),
        (Line("it's\n"), """Line(product="it's\\n", count=1)"""),
        (ApiKey(SECRET), "<ApiKey>"),
        (Plain(), "<Plain>"),
    ],
)
def test_fields_are_shown_unless_they_are_secret_or_left_out_of_the_repr(step, value, shown):
    assert step(value).arguments == f"value={shown}"


@pytest.mark.parametrize("mask", ["(<Line>,)", "(Line(product=..., count=1),)"])
def test_a_mask_that_names_the_class_still_hides_its_fields(step, mask):
    assert step(Line("private"), argsrepr=mask).arguments == mask


def test_an_object_that_holds_itself_is_shown_to_some_depth(step):
    line = Line("tea")
    line.count = line
    assert step(line).arguments.endswith("count=<Line>)))")


def test_a_secret_in_a_slot_is_kept_out_of_the_error(step):
    assert step(Order(7, [])).error.message == "*** is wrong"


IN_DJANGO = """
import django
from django.conf import settings

settings.configure(INSTALLED_APPS=[f"django.contrib.{app}" for app in ("contenttypes", "sessions")])
django.setup()
from django.contrib.contenttypes.models import ContentType
from django.contrib.sessions.models import Session
from failwell.core.redaction.redact import Redactor

models = [ContentType(pk=7, model="private"), ContentType(), Session(pk="private")]
print(Redactor().summary([("models", models)]))
"""


def test_a_django_model_shows_its_primary_key_unless_that_is_a_secret():
    """With no database, so a query would fail it."""
    shown = subprocess.check_output([sys.executable, "-c", IN_DJANGO], text=True)
    assert shown == "models=[<ContentType 7>, <ContentType None>, <Session ***>]\n"
