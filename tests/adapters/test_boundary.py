"""Only adapters know Celery's private names, its version, and which backend or broker is in use."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest
from celery import Celery, Task
from celery.backends.database import DatabaseBackend
from celery.backends.redis import RedisBackend
from celery.canvas import chord
from celery.worker.request import Request
from kombu import Consumer

import failwell

SOURCE = Path(failwell.__file__).parent
LIBRARIES = ("celery", "kombu", "billiard", "django_celery_results")
#: Python's own, despite their underscores.
STANDARD = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_exit"}
#: The classes that get our mixins, whose private methods could be overridden without a call.
OVERRIDABLE = {
    name
    for kind in (Celery, Task, Request, RedisBackend, DatabaseBackend, Consumer, chord)
    for name in dir(kind)
}
VERSIONS = {"VERSION", "version_info", "__version__"}
KIND_NAMES = re.compile(
    r"driver_(type|name)|transport_cls|backend_cls|implements(_incr)?"
    r"|is_(redis|django|sqlalchemy|rabbitmq|amqp|sqs|mysql)"
)
KIND_MODULES = re.compile(
    r"celery\.backends\.(?!base\b)|celery\.backends\.base\.DisabledBackend|django_celery_results"
    r"|kombu\.transport\.(redis|pyamqp|SQS|native_delayed_delivery)"
    r"|failwell\.adapters\.(results|brokers)\.(redis|django|sqlalchemy|rabbitmq)"
)


def is_private(name):
    return re.match(r"_(?!_|failwell)\w", name) and name not in STANDARD


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def attribute_read(node):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        return node.attr
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
        return node.args[1].value if isinstance(node.args[1], ast.Constant) else None
    return None


def own_names(tree):
    """The attributes that a file's classes define."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                yield from (getattr(one, "name", getattr(one, "id", "")) for one in targets)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) == "self":
                yield node.attr


@cache
def names_in(folder):
    """A class may inherit them from the file beside it."""
    return {name for path in folder.glob("*.py") for name in own_names(ast.parse(path.read_text()))}


def leaks(text, inherited=frozenset()):
    tree = ast.parse(text)
    own = {*own_names(tree), *inherited}
    for node in ast.walk(tree):
        for path in imported(node):
            first, *rest = path.split(".")
            hidden = first in LIBRARIES and any(is_private(one) or one in VERSIONS for one in rest)
            if hidden or KIND_MODULES.match(path):
                yield path
        name = node.attr if isinstance(node, ast.Attribute) else attribute_read(node)
        if (
            (name and is_private(name) and name not in own)
            or ((name := attribute_read(node)) and KIND_NAMES.fullmatch(name))
            or (name in VERSIONS and any(one in ast.unparse(node) for one in LIBRARIES))
        ):
            yield name
        if isinstance(node, ast.ClassDef) and node.name.endswith(("Hooks", "Endings", "Backend")):
            methods = (one.name for one in node.body if isinstance(one, ast.FunctionDef))
            yield from (one for one in methods if is_private(one) and one in OVERRIDABLE)


def test_nothing_leaks_out_of_the_adapters():
    found = {
        (str(path.relative_to(SOURCE)), name)
        for path in SOURCE.rglob("*.py")
        if SOURCE / "adapters" not in path.parents
        for name in leaks(path.read_text(), names_in(path.parent))
    }
    # core/ lies below the adapters, and a signature's public ``app`` may be any current app.
    assert found == {("core/marks.py", "_app")}


@pytest.mark.parametrize(
    "text",
    [
        "backend._get_task_meta_for(id)",
        "app._backend = None",
        "getattr(app, '_tasks')",
        "from celery import _state",
        "from celery.canvas import _chain",
        "class BackendHooks:\n    def _store_result(self): ...",
        "celery.VERSION >= (5, 7)",
        "from kombu import VERSION",
        "connection.transport.driver_type == 'redis'",
        "getattr(backend, 'implements_incr', False)",
        "compat.is_redis(backend)",
        "from celery.backends.redis import RedisBackend",
        "from failwell.adapters.results.redis import RedisResults",
    ],
)
def test_each_kind_of_leak_is_found(text):
    assert list(leaks(text))
