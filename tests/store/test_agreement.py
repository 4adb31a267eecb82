"""The three stores give the same answers to any sequence of operations."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from failwell.core.records import CLOSED, OPEN, RETURNABLE, StepState
from failwell.store.interface import CRASHED, OVERTAKEN, RELEASED, RETRIED, Change, Tombstone
from support.journals import HOUR, KINDS, Place, claim, close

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


def lease_of(owner):
    """A worker has one lease. These are never near the present, so the clocks do not matter."""
    return 0 if owner.startswith("dead") else HOUR


def tombstones_of(record):
    closed = {
        name: step_state
        for name, step_state in record.step_states.items()
        if step_state.status == CLOSED
    }
    return [
        Tombstone(record.head.id, name, step_state.attempt_number, 2**50)
        for name, step_state in closed.items()
    ]


def operation(random):
    """Drawn from few names, so that operations collide."""
    pick = random.choice

    def some(*values):
        return [value for value in values if random.random() < 0.25]

    run, step_key, attempt_number, owner = (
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
        "finish_by": pick([0, 0, 0, 0, 0, 1, 2]),
        "lease": lease_of(owner),
    }
    kind = pick(["claim"] * 5 + ["close"] * 6 + ["begin_ending"] * 2 + ["update"] * 3 + ["other"])
    if kind == "claim":
        write |= {"task": pick(["", "t", "u"]), "nonce": pick("nnm"), "sender": pick(["", "a:0"])}
        write |= dict.fromkeys(some("waiting", "redeliverable"), True)
        write |= dict.fromkeys(some("take_from"), pick(HOLDERS))
        return kind, claim(run, step_key, attempt_number, owner, **write)
    if kind == "close":
        write["status"] = pick([*[CLOSED] * 3, RETURNABLE, RETRIED, RELEASED, CRASHED, OVERTAKEN])
        write |= {"keep_message": pick([True, False]), "count": pick(["", "failed t"])}
        write["unsure"] = pick([True, False, False])
        return kind, close(
            run, step_key, attempt_number, owner, some(*"ab".replace(step_key, "")), **write
        )
    if kind == "begin_ending":
        how = pick([None, None, "", *HOLDERS]), pick([True, True, False])
        return kind, run, step_key, attempt_number, owner, lease_of(owner), *how
    if kind == "update":
        change = Change(pick([None, *STATES]), pick([None, "", "why"]), pick([None, True, False]))
        change.finish_by, change.due, change.lease = (
            pick([None, 0]),
            pick([None, -1]),
            lease_of(owner),
        )
        change.step_states = dict.fromkeys(
            some(*"ab"), StepState(attempt_number, pick([*OPEN, CLOSED]), owner)
        )
        change.fields = dict.fromkeys(some("f", "g", "dismissed"), pick(["3", None]))
        change.forget_ids = some("x")
        change.blobs = dict.fromkeys(some("m:a", "v:a"), pick([b"333", None]))
        change.causes = pick([None, dict.fromkeys(some("c", "c", "d"), pick("ij"))])
        return kind, run, change, pick([None, None, 1, 2, 3])
    return pick(
        [
            ("drop", run),
            ("forbid", some("x", "y", run), pick([True, True, False])),
            ("trim", pick(TAGS), 0, None, 9, pick([None, tombstones_of])),
            ("add_tombstones", [Tombstone(run, pick([step_key, "x:a:0"]), attempt_number, 2**50)]),
        ]
    )


def any_operations(random):
    return [operation(random) for _ in range(30)]


def healthy_chains(random):
    """Redis has a script of its own for these, which must notice whatever else has happened."""
    pick, operations = random.choice, []
    for _ in range(5):
        step_states, steps = "abc"[: pick([1, 2, 3])], []
        for place, step_key in enumerate(step_states):
            owner, child = pick(["live.1"] * 4 + HOLDERS), step_states[place + 1 : place + 2]
            write = {"blobs": {f"m:{step_key}": pick([b"1", b"22"])}, "lease": lease_of(owner)}
            if place:
                write["sender"] = f"{step_states[place - 1]}:0"
            else:
                write |= {"ids": ["x"], "tags": ["task:t"], "fields": pick([{}, {"p:a": "{}"}])}
            ending = {"count": "succeeded t", "unsure": not child and random.random() < 0.2}
            steps += [
                ("claim", claim("r1", step_key, 0, owner, nonce="n", task="t", **write)),
                ("close", close("r1", step_key, 0, owner, child, lease=lease_of(owner), **ending)),
            ]
        for step in steps:
            taken = "begin_ending", "r1", step[1].step_key, 0, "live.2", HOUR, step[1].owner
            others = [operation(random), pick(steps), taken, ("forbid", ["x"])]
            operations += [*(one for one in others if random.random() < 0.08), step]
        operations.append(("drop", "r1"))
    return operations


def view(store):
    found = [store.count(TAGS), store.counters(), sorted(store.orphaned(99))]
    found += [sorted(store.find("x")), sorted(cause[:3] for cause in store.causes())]
    for record in filter(None, map(store.load, RUNS)):
        head = replace(record.head, created=0, updated=0)
        found += [replace(record, head=head, now=0, tags=sorted(record.tags))]
        found += [store.blobs(head.id, sorted(record.blobs))]
    return found


@pytest.mark.timeout(300)  # It takes a minute beside other tests.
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
            for on_redis, *on_sql in zip(*histories, strict=False):
                assert on_sql == [on_redis] * len(on_sql)

        check()
