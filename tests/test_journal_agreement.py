"""The three stores give the same answers to any sequence of operations."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from failwell.journal.store import CRASHED, OVERTAKEN, RELEASED, RETRIED, Change, Tombstone
from failwell.model.records import CLOSED, OPEN, RETURNABLE, Token
from journal_kit import HOUR, KINDS, Place, claim, close

RUNS = ["r1", "r2"]
STATES = ["running", "succeeded", "failed", "stopped"]
TAGS = [
    "all",
    "unsuccessful",
    "dismissed",
    "task:t",
    "cause:c",
    *(f"state:{one}" for one in STATES),
]
HOLDERS = ["live.1", "live.2", "dead.1"]


def lease_of(holder):
    """A worker has one lease. These are never near the present, so the clocks do not matter."""
    return 0 if holder.startswith("dead") else HOUR


def mourn(record):
    closed = {name: token for name, token in record.tokens.items() if token.status == CLOSED}
    return [Tombstone(record.head.id, name, token.turn, 2**50) for name, token in closed.items()]


def operation(random):
    """Drawn from few names, so that operations collide."""
    pick = random.choice

    def some(*values):
        return [value for value in values if random.random() < 0.25]

    run, token, turn, holder = (
        pick([*RUNS, "r1"]),
        pick("aab"),
        pick([0, 0, 0, 1, 21]),
        pick(HOLDERS),
    )
    write = {
        "fields": dict.fromkeys(some("f", "g"), pick("12")),
        "blobs": dict.fromkeys(some("m:a", "m:b", "v:a"), pick([b"1", b"22"])),
        "ids": some("x", "y"),
        "tags": some("task:t"),
        "care": pick([0, 0, 0, 0, 0, 1, 2]),
        "lease": lease_of(holder),
    }
    kind = pick(["claim"] * 5 + ["close"] * 6 + ["seize"] * 2 + ["update"] * 3 + ["other"])
    if kind == "claim":
        write |= {"task": pick(["", "t", "u"]), "nonce": pick("nnm"), "sender": pick(["", "a:0"])}
        write |= dict.fromkeys(some("waiting", "redeliverable"), True)
        write |= dict.fromkeys(some("take_from"), pick(HOLDERS))
        return kind, claim(run, token, turn, holder, **write)
    if kind == "close":
        write["status"] = pick([*[CLOSED] * 3, RETURNABLE, RETRIED, RELEASED, CRASHED, OVERTAKEN])
        write |= {"keep_message": pick([True, False]), "count": pick(["", "failed t"])}
        write["unsure"] = pick([True, False, False])
        return kind, close(run, token, turn, holder, some(*"ab".replace(token, "")), **write)
    if kind == "seize":
        how = pick([None, None, "", *HOLDERS]), pick([True, True, False])
        return kind, run, token, turn, holder, lease_of(holder), *how
    if kind == "update":
        change = Change(pick([None, *STATES]), pick([None, "", "why"]), pick([None, True, False]))
        change.care, change.due, change.lease = pick([None, 0]), pick([None, -1]), lease_of(holder)
        change.tokens = dict.fromkeys(some(*"ab"), Token(turn, pick([*OPEN, CLOSED]), holder))
        change.fields = dict.fromkeys(some("f", "g"), pick(["3", None]))
        change.forget_ids = some("x")
        change.blobs = dict.fromkeys(some("m:a", "v:a"), pick([b"333", None]))
        change.causes = pick([None, dict.fromkeys(some("c", "c", "d"), pick("ij"))])
        return kind, run, change, pick([None, None, 1, 2, 3])
    return pick(
        [
            ("drop", run),
            ("forbid", some("x", "y", run), pick([True, True, False])),
            ("trim", pick(TAGS), 0, None, 9, pick([None, mourn])),
            ("bury", [Tombstone(run, pick([token, "x:a:0"]), turn, 2**50)]),
        ]
    )


def any_operations(random):
    return [operation(random) for _ in range(30)]


def healthy_chains(random):
    """Redis has scripts of its own for these, which must notice whatever else has happened."""
    pick, operations = random.choice, []
    for _ in range(5):
        tokens, steps = "abc"[: pick([1, 2, 3])], []
        for place, token in enumerate(tokens):
            holder, child = pick(["live.1"] * 4 + HOLDERS), tokens[place + 1 : place + 2]
            write = {"blobs": {f"m:{token}": pick([b"1", b"22"])}, "lease": lease_of(holder)}
            if place:
                write["sender"] = f"{tokens[place - 1]}:0"
            else:
                write |= {"ids": ["x"], "tags": ["task:t"], "fields": pick([{}, {"p:a": "{}"}])}
            ending = {"count": "succeeded t", "unsure": not child and random.random() < 0.2}
            steps += [
                ("claim", claim("r1", token, 0, holder, nonce="n", task="t", **write)),
                ("close", close("r1", token, 0, holder, child, lease=lease_of(holder), **ending)),
            ]
        for step in steps:
            taken = "seize", "r1", step[1].token, 0, "live.2", HOUR, step[1].holder
            others = [operation(random), pick(steps), taken, ("forbid", ["x"])]
            operations += [*(one for one in others if random.random() < 0.08), step]
        operations.append(("drop", "r1"))
    return operations


def view(store):
    found = [store.count(TAGS), store.counters(), sorted(store.stranded(99))]
    found += [sorted(store.find("x")), sorted(cause[:3] for cause in store.causes())]
    for record in filter(None, map(store.load, RUNS)):
        head = replace(record.head, created=0, updated=0)
        found += [replace(record, head=head, now=0, tags=sorted(record.tags))]
        found += [store.blobs(head.id, sorted(record.blobs))]
    return found


@pytest.mark.parametrize("draw", [any_operations, healthy_chains])
def test_the_stores_agree(request, draw):
    numbers = itertools.count()
    with ExitStack() as stack:
        places = [stack.enter_context(Place(request, kind)) for kind in KINDS]

        @seed(3)
        @settings(max_examples=40, deadline=None, database=None, suppress_health_check=HealthCheck)
        @given(st.randoms(use_true_random=True))
        def check(random):
            namespace = f"{draw.__name__}{next(numbers)}"
            operations = draw(random)
            histories = []
            for place in places:
                store, history = place.open(namespace), []
                for number, (name, *arguments) in enumerate(operations, 1):
                    if name == "drop":
                        history += view(store)
                    history.append((name, arguments, getattr(store, name)(*arguments)))
                    if number % 3 == 0:
                        store.pack(0, 9)
                    if number % 10 == 0:
                        history += view(store)
                store.drop("r1")
                store.drop("r2")
                if place.kind == "redis":
                    assert store.usage().bytes == store.usage().tombstones
                store.disconnect()
                histories.append(history)
            for on_redis, on_postgres, on_sqlite in zip(*histories, strict=False):
                assert on_redis == on_postgres == on_sqlite

        check()
