"""What every store promises, one operation at a time."""

import pytest

from failwell.core import records
from failwell.core.records import CLOSED, ENDING, HELD, QUEUED, RETURNABLE, WAITING, StepState
from failwell.errors import JournalTooNew
from failwell.store.interface import CRASHED, RELEASED, RETRIED, Change, Orphan, Verdict
from support.journals import HOUR, KINDS, Place, claim, close, end, ids, next_millisecond, row

ME, OTHER = "boot.1", "other.1"


@pytest.fixture(params=[*KINDS, "cluster"])
def place(request):
    with Place(request, request.param) as place:
        yield place


@pytest.fixture
def store(place):
    return place.store


def with_token(store, run, step_key):
    store.claim(claim(run, "keeps-it-open"))
    if step_key:
        store.update(run, Change(step_states={"a": step_key}, lease=HOUR))


def test_a_claim_makes_the_run(store):
    before = store.now()
    about = {"ids": ["step"], "tags": ["task:shop.pay"], "task": "shop.pay", "nonce": "n"}
    verdict = store.claim(claim(fields={"parent": "zoë"}, blobs={"m:a": b"\0\xff"}, **about))
    record = store.load("run")
    assert verdict == Verdict(True, False, "")
    assert (record.head.state, record.head.task, record.version) == ("running", "shop.pay", 1)
    assert before <= record.head.created == record.head.updated <= record.now
    assert record.step_states == {"a": StepState(0, HELD, ME, "n")}
    assert record.fields == {"parent": "zoë", "a:a:0": row("a", "running", turn=0)}
    assert (record.tags, record.blobs, record.damaged) == (["task:shop.pay"], {"m:a"}, False)
    assert store.blobs("run", ["m:a", "m:none"]) == {"m:a": b"\0\xff"}
    assert store.find("step") == store.find("run") == ["run"]


@pytest.mark.parametrize("children", ["b", "bc"])
def test_a_close_saves_the_messages_of_the_steps_that_it_opens_and_of_no_other(store, children):
    messages = {f"m:{child}": child.encode() for child in children}
    for run in ("ahead", "overtaken"):
        store.claim(claim(run, task="shop.pay"))
        store.claim(claim(run, "keeps-it-open"))
    store.claim(claim("overtaken", "b", sender="a:0"))
    store.close(close("overtaken", "b"))
    for run in ("ahead", "overtaken"):
        store.close(close(run, children=children, blobs=messages, count="succeeded shop.pay"))
    assert store.blobs("ahead", [*messages]) == messages
    assert store.load("overtaken").blobs == messages.keys() - {"m:b"}


@pytest.mark.parametrize("children", ["b", "bc"])
def test_a_redis_without_room_opens_steps_without_their_messages(request, children):
    with Place(request, "redis") as place:
        store = place.store
        store.claim(claim(task="shop.pay"))
        store.set_budget(store.usage().bytes + 5000, 10**6)
        blobs = {f"m:{child}": b"x" * 6000 for child in children}
        store.close(close(children=children, blobs=blobs, count="succeeded shop.pay"))
        record = store.load("run")
        assert (record.step_states["b"], record.blobs) == (StepState(), set())


def test_a_retry_that_has_been_overtaken_leaves_the_later_message(store):
    store.claim(claim())
    store.claim(claim(attempt_number=1, owner=OTHER, blobs={"m:a": b"later"}))
    store.close(close(status=RETRIED, keep_message=True, blobs={"m:a": b"earlier"}))
    assert store.blobs("run", ["m:a"]) == {"m:a": b"later"}


def test_an_unknown_run(place, store):
    assert store.load("run") is store.update("run", Change(state="failed")) is None
    assert (store.find("run"), store.blobs("run", ["m:a"]), store.blobs("run", [])) == ([], {}, {})
    store.drop("run")
    assert place.leftovers() == []


def test_claims(store):
    held = StepState(0, HELD, OTHER, "n")
    mine = StepState(0, HELD, ME, "n")
    cases = [
        (None, {}, True, mine),
        (StepState(), {"waiting": True}, True, StepState(0, WAITING, ME, "n")),
        (StepState(0, WAITING, ME), {}, True, mine),
        (StepState(0, WAITING, OTHER), {}, True, mine),
        (StepState(0, RETURNABLE, OTHER), {}, True, mine),
        (StepState(0, QUEUED, OTHER, "n", "!"), {}, True, mine._replace(deaths="!")),
        (
            StepState(0, CLOSED, OTHER, "n", "!"),
            {"attempt_number": 1},
            True,
            mine._replace(attempt_number=1),
        ),
        (held, {"redeliverable": True}, True, mine._replace(deaths="other")),
        (held, {"waiting": True}, True, held),
        (held, {}, False, held),
        (held._replace(nonce="twin"), {"redeliverable": True}, False, None),
        (StepState(0, CLOSED, ME), {}, False, None),
        (StepState(0, CLOSED, OTHER), {"redeliverable": True}, False, None),
        (StepState(1), {}, False, None),
    ]
    for number, (before, options, granted, after) in enumerate(cases):
        run = f"run{number}"
        with_token(store, run, before)
        for _ in ("once", "again"):
            verdict = store.claim(claim(run, nonce="n", **options))
            assert (verdict.granted, store.load(run).step_states["a"]) == (
                granted,
                after or before,
            ), run
        assert verdict.deaths == (after.deaths if granted else "")


def test_seizures(store):
    cases = [
        (None, None, True),
        (StepState(0, HELD, ME), None, True),
        (StepState(0, HELD, OTHER), None, True),
        (StepState(0, HELD, OTHER), OTHER, True),
        (StepState(0, HELD, OTHER), "third.1", False),
        (StepState(0, ENDING, OTHER), None, False),
        (StepState(0, ENDING, OTHER), OTHER, True),
        (StepState(), "", True),
        (StepState(0, RETURNABLE, OTHER), None, True),
        (StepState(0, RETURNABLE, OTHER), OTHER, False),
        (StepState(0, CLOSED, ME), None, False),
        (StepState(1), None, False),
    ]
    for number, (before, take_from, granted) in enumerate(cases):
        run = f"run{number}"
        with_token(store, run, before)
        for _ in ("once", "again"):
            assert store.begin_ending(run, "a", 0, ME, HOUR, take_from).granted == granted, run
        record = store.load(run)
        assert record.step_states["a"] == (StepState(0, ENDING, ME) if granted else before)
        assert ("x:a:0" in record.fields) == (granted and take_from is not None)


def test_closes(store):
    held = StepState(0, HELD, ME, "n")
    cases = [
        (held, CLOSED, StepState(0, CLOSED, ME, "n"), False),
        (None, CLOSED, StepState(0, CLOSED, ME), False),
        (held, RETURNABLE, StepState(0, RETURNABLE, ME, "n"), False),
        (held, RETRIED, StepState(1), False),
        (held, RELEASED, StepState(0, QUEUED, ME, "n"), False),
        (held._replace(deaths="!"), CRASHED, StepState(0, QUEUED, ME, "n", "! !"), False),
        (StepState(0, HELD, OTHER), CLOSED, StepState(0, CLOSED, ME), False),
        (StepState(0, HELD, OTHER), RELEASED, None, False),
        (StepState(1, HELD, OTHER), RETRIED, None, False),
        (StepState(0, ENDING, OTHER), CLOSED, None, True),
        (StepState(0, CLOSED, OTHER), CLOSED, None, True),
    ]
    for number, (before, status, after, late) in enumerate(cases):
        run = f"run{number}"
        with_token(store, run, before)
        for _ in ("once", "again"):
            assert store.close(close(run, status=status, children="b", count=run)) is False
        record = store.load(run)
        assert (record.step_states["a"], "late:a:0" in record.fields) == (after or before, late), (
            run
        )
        assert store.counters().get(run, 0) == (1 if after else 0)
        assert not (late and "b" in record.step_states)


def test_a_chain_succeeds_by_itself_and_keeps_no_blobs(store):
    store.claim(claim(blobs={"m:a": b"1", "c:x": b"2"}))
    store.close(close(children="b"))
    assert (store.load("run").head.state, store.load("run").blobs) == ("running", {"c:x"})
    store.claim(claim(step_key="b", blobs={"m:b": b"3"}))
    assert store.close(close(step_key="b", keep_message=True, blobs={"v:b": b"4"})) is False
    assert (store.load("run").head.state, store.load("run").blobs) == ("succeeded", set())
    assert store.count(["state:running", "state:succeeded", "unsuccessful"]) == [[0], [1], [0]]


def test_repeating_a_write_changes_nothing(place, store):
    first = claim(ids=["x"], tags=["task:t"], fields={"f": "1"}, blobs={"m:a": b"1"})
    last = close(step_key="b", finish_by=records.FINISH, count="failed t")
    for write in (first, close(children="b", ids=["y"], count="succeeded t"), last):
        send = store.claim if write is first else store.close
        answer, stored = send(write), place.contents()
        assert (send(write), place.contents()) == (answer, stored)
    assert answer is True


def test_a_child_may_close_before_its_parent(store):
    store.claim(claim())
    store.claim(claim(step_key="b"))
    store.close(close(step_key="b"))
    assert store.load("run").head.state == "running"
    store.close(close(children="b"))
    record = store.load("run")
    assert (record.head.state, record.latest("b").state) == ("succeeded", "succeeded")


def test_a_late_parent_reopens_a_run_that_seemed_over(store):
    store.claim(claim(step_key="b"))
    store.close(close(step_key="b"))
    assert store.load("run").head.state == "succeeded"
    store.close(close(children="bc"))
    assert store.count(["state:running", "state:succeeded"]) == [[1], [0]]


def test_a_run_that_begins_without_its_first_step_proves_nothing(store):
    assert store.claim(claim("later", "b", sender="a:0")).unplanned
    store.close(close("closed"))
    store.begin_ending("seized", "a", 0, ME, HOUR)
    store.claim(claim("first"))
    store.claim(claim("retry", attempt_number=1, sender="a:0"))
    cares = [store.load(run).finish_by for run in ("later", "closed", "seized", "first", "retry")]
    assert cares == [records.SWEEP] * 3 + [records.CLEAN] * 2
    plan = {"ids": ["step"], "tags": ["task:t"], "fields": {"p:b": "{}"}}
    assert store.claim(claim("later", "b", sender="a:0", **plan)) == Verdict(True)
    assert (store.find("step"), store.load("later").fields["p:b"]) == (["later"], "{}")


def test_who_finishes_a_run(store):
    store.claim(claim("finish"))
    assert store.close(close("finish", finish_by=records.FINISH, lease=0)) is True
    assert store.close(close("sweep", finish_by=records.SWEEP)) is False
    store.claim(claim("cancelled"))
    store.update("cancelled", Change(cancelled=True))
    assert store.claim(claim("cancelled")) == Verdict(True, True)
    assert store.close(close("cancelled")) is True
    assert store.count(["state:running"]) == [[3]]
    assert "finish" in ids(store.due(10, HOUR))


def test_an_unsure_close_counts_only_if_it_is_the_last(store):
    for run, last in (("sure", False), ("unsure", True)):
        store.claim(claim(run))
        assert store.close(close(run, children="b", unsure=True)) is False
        for _ in ("once", "again"):
            assert store.close(close(run, "b", unsure=last)) is last
        assert store.load(run).head.state == ("running" if last else "succeeded")
    assert store.close(close("swept", finish_by=records.SWEEP, unsure=True)) is False


def test_what_a_fenced_attempt_sent_does_not_run(store):
    store.claim(claim())
    store.begin_ending("run", "a", 0, OTHER, HOUR, take_from=ME)
    assert not store.claim(claim(step_key="b", sender="a:0")).granted
    assert store.claim(claim(step_key="c", sender="a:0:x")).granted
    store.close(close(owner=OTHER, status=RETRIED))
    store.close(close(children="b"))
    record = store.load("run")
    assert ("late:a:0" in record.fields, "b" in record.step_states) == (True, False)


def test_a_step_that_was_claimed_before_its_sender_was_fenced_still_runs(store):
    store.claim(claim())
    store.claim(claim(step_key="waits", sender="a:0", waiting=True))
    store.claim(claim(step_key="requeued", sender="a:0"))
    store.close(close(step_key="requeued", status=CRASHED))
    store.begin_ending("run", "a", 0, OTHER, HOUR, take_from=ME)
    for step_key in ("waits", "requeued"):
        assert store.claim(claim(step_key=step_key, sender="a:0", owner="third.1")).granted


def test_a_step_keeps_its_last_twenty_attempts(store):
    for attempt_number in (*range(25), 2):
        store.close(close(attempt_number=attempt_number, status=RETRIED))
    attempt_numbers = sorted(
        one["turn"] for one in store.load("run").each(records.ATTEMPT).values()
    )
    assert attempt_numbers == list(range(5, 25))


def test_fields_and_the_task_are_set_once(store):
    store.claim(claim(fields={"parent": "first"}))
    store.claim(claim(step_key="b", fields={"parent": "second"}, task="one"))
    store.claim(claim(step_key="c", task="two"))
    record = store.load("run")
    assert (record.fields["parent"], record.head.task) == ("first", "one")


def test_a_wide_close(store):
    children = [f"child{number}" for number in range(3000)]
    store.close(close(children=children, ids=children))
    assert len(store.load("run").step_states) == 3001
    assert store.find("child2999") == store.find("child", prefix=True) == ["run"]
    store.drop("run")
    assert store.find("child", prefix=True) == []


def test_an_update_needs_the_version_that_it_names(store):
    store.claim(claim(fields={"x": "1", "y": "2"}, blobs={"m:a": b"1", "m:b": b"2"}))
    assert store.update("run", Change(fields={"y": "3"})).version == 1
    change = Change(
        summary="why", finish_by=2, fields={"x": None}, blobs={"m:a": None, "m:b": b"33"}
    )
    assert store.update("run", change, 0) is None
    assert store.update("run", change, 1).version == 2
    assert store.update("run", change, 1) is None
    record = store.load("run")
    assert (record.head.summary, record.finish_by, record.fields["y"]) == ("why", 2, "3")
    assert "x" not in record.fields
    assert store.blobs("run", ["m:a", "m:b"]) == {"m:b": b"33"}


def test_a_resume_takes_a_run_out_of_reach_of_pruning(store):
    end(store, "run")
    assert store.count(["unsuccessful", "saved"]) == [[1], [1]]
    store.update("run", Change(state="running", step_states={"a": StepState(1)}, finish_by=0))
    assert store.count(["unsuccessful", "saved", "cause:boom"]) == [[0], [0], [1]]
    assert store.trim("cause:boom", 0, 0, 10) == 0
    store.close(close(attempt_number=1))
    assert store.load("run").head.state == "succeeded"


def test_a_cause_opens_once_until_it_has_no_runs(store):
    assert (end(store, "one"), end(store, "two"), end(store, "three", cause="new")) == (
        ["boom"],
        [],
        ["new"],
    )
    boom, _ = sorted(store.causes())
    assert (boom.id, boom.info, boom.runs) == ("boom", "about boom", 2)
    assert store.load("one").head.created <= boom.first <= boom.last <= store.now()
    store.drop("one")
    store.update("two", Change(causes={}))
    assert [cause.id for cause in store.causes()] == ["new"]
    assert end(store, "four") == ["boom"]


def test_a_cause_keeps_its_first_time_when_its_run_ends_by_it_again(store):
    end(store, "one")
    [before] = store.causes()
    for _ in range(2):
        next_millisecond(store)
        store.update("one", Change(state="running"))
        store.update("one", Change(state="failed", causes={"boom": "about boom"}))
    [after] = store.causes()
    assert after.first == before.first < after.last
    assert store.count(["first:boom", "again:boom"], [0, after.last]) == [[1, 0], [0, 1]]
    store.update("one", Change(causes={}))
    assert store.count(["first:boom", "again:boom"]) == [[0], [0]]


@pytest.mark.parametrize("endings", [0, 1])
def test_a_cause_has_its_first_time_again_when_a_dismissed_run_comes_back(store, endings):
    end(store, "one")
    [before], causes = store.causes(), {"boom": "about boom"}
    for change in [Change(state="failed", causes=causes)] * endings + [
        Change(causes={}, fields={"dismissed": "{}"}),
        Change(causes=causes, fields={"dismissed": None}),
    ] * 2:
        next_millisecond(store)
        store.update("one", change)
        assert [cause.first for cause in store.causes()] == [before.first] * len(change.causes)
    assert store.count(["first:boom", "aside:boom"]) == [[1], [0]]
    store.update("one", Change(causes={}, fields={"dismissed": "{}"}))
    store.drop("one")
    assert store.count(["first:boom", "aside:boom"]) == [[0], [0]]


def test_overlaps_count_the_runs_that_causes_share(store, monkeypatch):
    monkeypatch.setattr("failwell.store.redis.queries._WALK", 2)
    for number, causes in enumerate(["abc", "ab", "ab", "a", "a", "d"]):
        end(store, f"run{number}")
        store.update(f"run{number}", Change(causes=dict.fromkeys(causes, "{}")))
    assert [store.overlaps(cause) for cause in "acde"] == [
        {"b": 3, "c": 1},
        {"a": 1, "b": 1},
        {},
        {},
    ]


def test_a_cause_opens_again_once_it_has_been_quiet(store):
    end(store, "one")
    end(store, "two", cause="other")
    next_millisecond(store)
    for quiet_for, opened in ((HOUR, []), (0, ["boom"])):
        joining = Change(causes={"boom": "about boom"}, quiet_for=quiet_for)
        assert store.update("two", joining).opened == opened
        store.update("two", Change(causes={}))


def test_revokes_are_remembered_for_a_time(store):
    store.add_revokes(["brief"], 1)
    store.add_revokes(["a", "é", "a"], HOUR)
    next_millisecond(store)
    store.tidy(HOUR)
    assert store.revokes() == dict.fromkeys("aé", pytest.approx(HOUR, rel=0.1))


def test_find(store):
    store.claim(claim("one", ids=["ab", "abc", "é%_*"]))
    store.claim(claim("two", ids=["abc", "Abd"]))
    assert store.find("ab") == store.find("é%", prefix=True) == ["one"]
    assert sorted(store.find("abc")) == sorted(store.find("a", prefix=True)) == ["one", "two"]
    assert len(store.find("abc", limit=1)) == len(store.find("a", True, 1)) == 1
    assert store.find("a") == store.find("%", prefix=True) == store.find("*", prefix=True) == []


def test_find_gives_the_newest_first(store):
    runs = [f"run{number * 7 % 30}" for number in range(30)]
    for run in runs:
        next_millisecond(store)
        store.claim(claim(run, ids=["nightly"]))
    assert store.find("nightly") == runs[:-11:-1]


def test_a_forbidden_id_cancels_the_run_that_shows_it(store):
    store.forbid(["x", "y", "z", "old", "by-run"])
    store.forbid(["y"], forbidden=False)
    assert store.claim(claim("one", ids=["x"])).cancelled
    assert store.claim(claim("by-run")).cancelled
    assert not store.claim(claim("two", ids=["x", "y"])).cancelled
    store.tidy(HOUR)
    assert store.close(close("two", ids=["z"])) is True
    store.tidy(0)
    assert not store.claim(claim("three", ids=["old"])).cancelled


def test_only_a_dead_workers_steps_are_stranded(store):
    store.claim(claim(step_key="live", owner="live.1", lease=0))
    store.beat("live", "here", HOUR)
    store.claim(claim(step_key="unbeaten", owner="new.1"))
    store.claim(claim(step_key="waiting", owner="dead.1", waiting=True, lease=0))
    store.claim(claim(step_key="lost", owner="dead.2", lease=0))
    store.claim(claim(step_key="done", owner="dead.3", lease=0))
    store.close(close(step_key="done", owner="dead.3"))
    store.tidy(0)
    assert store.workers() == {"live": "here"}
    assert store.orphaned(10) == [Orphan("run", "lost", "dead.2")]
    store.beat("live", "here", 0)
    assert store.workers() == {}
    assert (len(store.orphaned(10)), len(store.orphaned(1))) == (2, 1)


def test_due_hands_a_run_out_once(store):
    for run, lease in (("one", 0), ("two", 0), ("later", HOUR), ("never", 0)):
        store.claim(claim(run, lease=lease))
    store.update("never", Change(due=-1))
    assert sorted(ids(store.due(1, HOUR)) + ids(store.due(9, HOUR))) == ["one", "two"]
    assert store.due(9, HOUR) == []
    store.update("later", Change(due=0))
    assert store.due(9, HOUR) == [store.load("later").head]


@pytest.mark.parametrize("walk", [2, 100], ids=["long", "short"])
def test_listings(store, monkeypatch, walk):
    monkeypatch.setattr("failwell.store.sql.queries.WALK", walk)
    times = []
    for number, state in enumerate(["failed", "stopped", "failed", "succeeded", "failed"]):
        times.append(next_millisecond(store))
        end(store, f"r{number}", state, task="odd" if number % 2 else "even")
    assert ids(store.tagged(["all"])) == ["r4", "r3", "r2", "r1", "r0"]
    assert ids(store.tagged(["unsuccessful"], limit=2, offset=1)) == ["r2", "r1"]
    assert ids(store.tagged(["all"], since=times[3])) == ["r4", "r3"]
    assert store.tagged(["task:odd", "cause:boom"]) == [store.load("r1").head]
    three = ["all", "task:even", "state:failed"]
    assert ids(store.tagged(three, since=times[1], offset=1)) == ["r2"]
    assert store.tagged(["all", "task:none"]) == store.tagged(["all"], limit=0) == []
    counts = store.count(["all", "state:failed", "none"], [times[1], times[3]])
    assert counts == [[2, 2], [1, 1], [0, 0]]
    assert store.counters() == {"failed even": 3, "stopped odd": 1, "succeeded odd": 1}


def test_trim(store):
    for number in range(6):
        next_millisecond(store)
        end(store, f"r{number}")
    assert store.trim("unsuccessful", 6, HOUR, 10) == store.trim("all", 10**12, 10**15, 10) == 0
    assert store.trim("unsuccessful", 3, None, 2) == 2
    assert store.trim("unsuccessful", 3, HOUR, 10) == 1
    assert ids(store.tagged(["all"])) == ["r5", "r4", "r3"]
    assert store.trim("unsuccessful", 100, 0, 10) == 3


def test_nothing_is_left_after_pruning(place, store):
    store.beat("boot", "info", HOUR)
    store.forbid(["never-seen"])
    for state in ("succeeded", "failed", "stopped"):
        end(store, state, state, message=b"x" * 20_000)
    store.update("succeeded", Change(blobs={"c:late": b"checkpoint"}))
    store.update("failed", Change(state="running", step_states={"a": StepState(1)}))
    store.claim(claim("failed", attempt_number=1, ids=["new"], blobs={"m:a": b"smaller"}))
    store.claim(claim("running", ids=["x"], tags=["task:t"], blobs={"m:a": b"x" * 20_000}))
    assert store.usage().bytes > 40_000
    store.pack(0, 10)
    store.trim("all", 0, None, 10)
    store.drop("running")
    store.drop("failed")
    store.beat("boot", "info", 0)
    store.tidy(0)
    assert place.leftovers() == []
    if place.kind == "redis":
        assert store.usage()[:2] == (0, 0)


def test_namespaces_do_not_see_each_other(place, store):
    other = place.open(place.namespace + ":run")
    end(other, "run")
    other.claim(claim("held", lease=0))
    other.beat("live", "", HOUR)
    other.forbid(["x"])
    assert [store.find("run"), store.tagged(["all"]), store.causes()] == [[], [], []]
    assert [store.orphaned(9), store.due(9, 0), store.workers(), store.counters()] == [
        [],
        [],
        {},
        {},
    ]
    assert not store.claim(claim("held", ids=["x"])).cancelled
    assert end(store, "run") == ["boom"]
    assert store.trim("unsuccessful", 0, None, 9) == 1
    assert other.blobs("run", ["m:a"]) == {"m:a": b"message"}


def test_a_close_straight_after_its_claim_does_not_reopen_a_child_that_has_run(store):
    store.close(close(step_key="b", finish_by=records.SWEEP))
    store.claim(claim())
    store.close(close(children="b"))
    assert not store.load("run").open


@pytest.mark.parametrize("kind", [*KINDS, "cluster"])
def test_a_newer_format_is_refused_and_left_alone(request, kind):
    with Place(request, kind, own=True) as place:
        end(place.store, "run")
        place.store.claim(claim("held", lease=0, task="t"))
        if place.kind == "redis":
            place.redis().set(place.prefix + "format", 2)
        else:
            place.sql("UPDATE failwell_notes SET number = 2 WHERE kind = 'format'")
        before, fresh = place.contents(), place.open()
        for store in (place.store, fresh):
            for call, *arguments in [
                (store.close, close("held", children="b", count="succeeded t")),
                (store.claim, claim("new")),
                (store.claim, claim("held", "b", blobs={"m:b": b"message"})),
                (store.close, close("held")),
                (store.begin_ending, "held", "a", 0, ME, HOUR),
                (store.update, "run", Change(cancelled=True)),
                (store.beat, "boot", "", HOUR),
                (store.forbid, ["x"]),
                (store.due, 9, HOUR),
                (store.trim, "all", 0, 0, 9),
                (store.drop, "run"),
                (store.tidy, 0),
                (fresh.load, "run"),
            ]:
                with pytest.raises(JournalTooNew, match=r"format 2.*Upgrade"):
                    call(*arguments)
        assert place.contents() == before
