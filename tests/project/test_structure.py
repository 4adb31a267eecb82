"""The shape of the source, read from the source."""

import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2] / "src" / "failwell"
MOST_FILES = 15
#: Attributes of Celery's and Python's objects, which one of our classes happens to have too.
NOT_OURS = re.compile(
    r"""
    \S+\.(failwell_\w+|__\w+__)
    | error\.args
    | (signature|copy)\.(tasks|body)
    | \w*request\.(id|group|chord|expires|properties|stamps)
    | message\.accept
    | (group|kind|\S*Chord)\.(apply|apply_async|run)
    """,
    re.VERBOSE,
)


def test_no_folder_is_crowded():
    files = [path for path in SOURCE.rglob("*.*") if path.suffix != ".pyc" and path.is_file()]
    counts = Counter(path.parent.relative_to(SOURCE).as_posix() for path in files)
    assert counts
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def assigned(tree):
    """Each attribute that is set or deleted, as its object, its name and its line."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name, ast.Store() | ast.Del()):
                yield ast.unparse(owner), name, node.lineno
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, ast.Constant(name), *_]):
                yield ast.unparse(owner), name, node.lineno


def declared(tree):
    """The attributes of a module's classes."""
    names = {name for owner, name, _ in assigned(tree) if owner in ("self", "cls")}
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for statement in cls.body:
            match statement:
                case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                    names.add(name)
                case ast.FunctionDef(name):
                    names.add(name)
    return names


def trespasses(sources):
    trees = {module: ast.parse(text) for module, text in sources.items()}
    homes = defaultdict(set)
    for module, tree in trees.items():
        for name in declared(tree):
            homes[name].add(module)
    return [
        f"{module}:{line} {owner}.{name}"
        for module, tree in trees.items()
        for owner, name, line in assigned(tree)
        if homes[name] and module not in homes[name] and not NOT_OURS.fullmatch(f"{owner}.{name}")
    ]


def test_no_module_assigns_the_attributes_of_another():
    paths = sorted(SOURCE.rglob("*.py"))
    sources = {path.relative_to(SOURCE).as_posix(): path.read_bytes() for path in paths}
    assert trespasses(sources) == []


@pytest.mark.parametrize(
    "declaration", ["state: str", "state = ''", "def __init__(self): self.state = ''"]
)
@pytest.mark.parametrize(
    "code",
    ["step.state = 1", "step.state += 1", "_, step.state = pair", "setattr(step, 'state', 1)"],
)
def test_the_check_finds(declaration, code):
    home = f"class Step:\n    {declaration}\n"
    assert trespasses({"home": home, "other": code}) == ["other:1 step.state"]
    assert trespasses({"home": home + code}) == []
