"""Only ``core/payloads.py`` turns users' data into what the journal holds, or back."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2] / "src" / "failwell"
LIBRARIES = {"base64", "gzip", "json", "marshal", "msgpack", "pickle", "serialization", "zlib"}
#: Whatever makes a payload, or may hand one to a module that stores it.
WRITERS = ("engine/", "loops/", "maintenance/")
#: What they may encode by themselves.
NO_PAYLOAD = {
    "maintenance/heartbeat.py": "a worker's own description, and the start of its heartbeat",
    "maintenance/liveness.py": "for how long a worker has been silent",
    "engine/alerts/__init__.py": "a cause's description, which is redacted",
    "engine/joining/will.py": "the body of a Celery message, which the codec then saves",
    "engine/stalls/declared.py": "digests of tasks' names, and whether each is resumable",
    "engine/stalls/queues.py": "what is known of a queue, and what heartbeats say",
    "engine/step/delivery.py": "the body of a Celery message that came with none",
}


def touches_payloads(tree):
    """Whether it reads or writes the content of blobs, or knows the field of a handler."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="blobs")) | ast.keyword("blobs"):
                return True
            case ast.Constant("signature"):
                return True
    return False


def own_encoding(tree):
    """The lines that import an encoder, or make bytes of the JSON that is meant for fields."""
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                names = [getattr(node, "module", None) or "", *(one.name for one in node.names)]
                if LIBRARIES & set(".".join(names).split(".")):
                    yield node.lineno
            case ast.Attribute(ast.Call(ast.Name("dump") | ast.Attribute(attr="dump")), "encode"):
                yield node.lineno


def test_no_other_module_encodes_users_data():
    found = []
    for path in sorted(SOURCE.rglob("*.py")):
        name, tree = path.relative_to(SOURCE).as_posix(), ast.parse(path.read_bytes())
        # A store wraps the bytes that it is given, as the spool does in base64.
        if name.startswith("store/") or name == "core/payloads.py":
            continue
        if touches_payloads(tree) or (name.startswith(WRITERS) and name not in NO_PAYLOAD):
            found += [f"{name}:{line}" for line in own_encoding(tree)]
    assert found == [], "Give Payloads a pair of methods for it."


@pytest.mark.parametrize(
    "code",
    [
        "import json",
        "from base64 import b64encode",
        "from kombu.serialization import dumps",
        "from kombu import serialization",
        "blob = dump(value).encode()",
        "blob = records.dump(value).encode()",
    ],
)
def test_the_check_finds(code):
    assert list(own_encoding(ast.parse(code))) == [1]
