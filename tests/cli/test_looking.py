"""``causes``, ``runs`` and ``show``."""

import shlex

import pytest
from celery import chain, chord

import failwell
from apps.front_ends import HOSTILE, Desk
from failwell.store.interface import Change

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module", params=["redis", "postgres"])
def desk(request, servers):
    with Desk(*servers(request.param)) as desk:
        desk.worker()
        yield desk


def ids(runs):
    return {run["id"] for run in runs}


def test_causes_are_one_line_each_with_the_largest_first(desk):
    small, large = desk.outage(1), desk.outage(3)
    listing = desk.type("causes")
    rows = {line.split("\t")[0]: line.split("\t") for line in listing.stdout.splitlines()}
    assert list(rows) == list(desk.causes())
    assert list(rows).index(large.cause) < list(rows).index(small.cause)
    assert rows[large.cause][1:4] == ["3", "failed", "lab.upstream"]
    assert "\x1b" not in listing.output
    assert "resume --cause" in listing.stderr
    assert len([cause for cause in desk.json("causes", "-n", 1) if not cause["expected"]]) == 1


@pytest.mark.expects_log("stopped: access revoked")
def test_runs_are_filtered_as_people_type_it(desk):
    outage, case = desk.outage(2), desk.case()
    stopped, good = desk.end(case.step("a", "stop", "late")), desk.end(case.step("b", task="late"))
    assert ids(desk.json("runs", "--cause", f" {outage.cause[:7].upper()} ")) == set(outage.runs)
    assert ids(desk.json("runs", "--task", "LATE")) == {stopped.id, good.id}
    late = ("runs", "--task", "lab.late")
    assert ids(desk.json(*late, "--state", " Stopped")) == {stopped.id}
    assert ids(desk.json(*late, "--state", "unsuccessful")) == {stopped.id}
    both = desk.json(*late, "--state", "stopped, succeeded", "--since", "1h 30m")
    assert [run["id"] for run in both] == [good.id, stopped.id]
    assert desk.json(*late, "--since", "1ms") == []
    assert desk.json("runs", "--cause", outage.cause, "--state", "stopped") == []
    assert "No run matches" in desk.type("runs", "--task", "nothing").stderr


def test_a_cut_listing_says_so(desk):
    outage = desk.outage(3)
    cut = desk.type("runs", "--cause", outage.cause, "--limit", 2)
    assert len(cut.stdout.splitlines()) == 2
    assert "--limit all" in cut.stderr
    whole = desk.type("runs", "--cause", outage.cause, "--limit", "ALL")
    assert {line.split("\t")[0] for line in whole.stdout.splitlines()} == set(outage.runs)
    assert "--limit" not in whole.stderr


def test_show_gives_the_tree_the_traceback_and_a_command_that_works(desk):
    case = desk.case()
    header = [case.step("b"), case.step("c", "exception")]
    run = desk.end(chain(case.step("a"), chord(header, case.step("d"))))
    shown = desk.type("show", run.id[:8].upper()).stdout
    assert shown.startswith(str(run))
    assert shown.index("Traceback") < shown.index("raise error") < shown.index("resume")
    assert "trace_task" not in shown
    assert "trace_task" in desk.type("show", run.id, "--full").stdout
    assert desk.json("show", case.id("d")) == run.as_dict() | {"causes": [desk.cause_of(run.id)]}

    case.mend()
    advice = next(line for line in shown.splitlines() if "failwell resume" in line)
    desk.type(*shlex.split(advice)[2:])
    assert desk.ended(run.id).state == "succeeded"
    assert "failwell resume" not in desk.type("show", run.id).stdout
    [listed] = [one for one in desk.json("runs") if one["id"] == run.id]
    assert listed["cause"] is None


def test_show_takes_a_cause_and_gives_an_example(desk):
    outage = desk.outage(2)
    assert desk.json("show", outage.cause)["id"] in outage.runs


def test_show_says_why_a_run_cannot_be_resumed(desk):
    run = desk.end(desk.case().step("a", "exception", "unsaved"))
    assert "--done STEP=VALUE" in desk.type("show", run.id).stdout


def test_a_prefix_must_be_unique(desk):
    case = desk.case()
    one, two = desk.end(case.step("ab1")), desk.end(case.step("ab12"))
    assert desk.json("show", case.id("ab1"))["id"] == one.id
    refusal = desk.type("show", case.id("ab"), code=3).stderr
    assert one.id in refusal
    assert two.id in refusal


@pytest.mark.parametrize("terminal", [False, True])
def test_markup_and_escapes_stay_text(desk, terminal):
    outage = desk.outage(1, task=HOSTILE, message=HOSTILE + "\ud800")
    for words in (
        ["causes"],
        ["runs", "--cause", outage.cause],
        ["show", outage.runs[0]],
        ["dismiss", "--cause", outage.cause, "--yes"],
    ):
        output = desk.type(*words, terminal=terminal).output
        assert "[bold" in output
        assert not [bad for bad in ("\x1b[2J", "\x1b]", "\x07", "\u202e", "🔥") if bad in output]


def test_no_secret_is_shown(desk):
    outage = desk.outage(1, password="hunter2-hunter2", message="cannot use hunter2-hunter2")
    for words in (["causes"], ["runs"], ["show", outage.runs[0], "--full"]):
        output = desk.type(*words).output + desk.type(*words, "--json").output
        assert "cannot use ***" in output
        assert "hunter2" not in output


@pytest.mark.parametrize(
    "damage", ["{", "[]", '{"state": "failed", "cause": {"task": 1}, "counts": 2, "kind": []}']
)
def test_a_damaged_record_stops_no_listing(desk, damage):
    broken, whole = desk.outage(1), desk.outage(1)
    [run] = broken.runs
    rows = [name for name in desk.store.load(run).fields if name.startswith("a:")]
    change = Change(
        summary=damage, causes={broken.cause: damage}, fields=dict.fromkeys(rows, damage)
    )
    desk.store.update(run, change)
    desk.store.beat("damaged", damage, 2000)
    causes = desk.causes()
    assert (causes[broken.cause]["kind"], causes[whole.cause]["kind"]) == ("unknown", "failed")
    assert {run, *whole.runs} <= ids(desk.json("runs"))
    assert run in desk.type("runs").stdout
    assert "damaged" in desk.type("show", run).stdout
    client = desk.client()
    for path in ("/", "/runs", f"/runs/{run}", f"/causes/{broken.cause}", "/metrics"):
        assert client.get(path).status_code == 200
    desk.type("resume", run, code=1)
    desk.type("dismiss", "--cause", broken.cause, "--yes")
    assert broken.cause not in desk.causes()


def test_runs_are_searched_and_listed_with_their_key_or_first_arguments(desk):
    case = desk.case("Search")
    keyed = desk.ended(failwell.start(case.step("a", order=137), key=f"{case.name}/order"))
    plain = desk.end(chain(case.step("b", order=1370), case.step("c", "exception", order=137)))
    desk.end(case.step("d", order=1370))
    desk.store.pack(0, 99)
    words = ("runs", "--search", f"{case.name.upper()} order=137")
    rows = [line.split("\t") for line in desk.type(*words).stdout.splitlines()]
    assert [(row[0], row[4]) for row in rows] == [
        (plain.id, plain.steps[0].arguments),
        (keyed.id, keyed.key),
    ]
    [failed] = desk.json(*words, "--state", "failed")
    assert {"kind": "arguments", "text": plain.steps[1].arguments} in failed["matched"]
    assert "--limit all" in desk.type(*words, "-n", 1).stderr
    assert "No run matches" in desk.type("runs", "--search", "order=13").stderr
    assert "no letter or digit" in desk.type("runs", "--search", "", code=2).stderr
    assert keyed.key in desk.client().get("/runs").text
