"""The dashboard's pages, buttons and metrics."""

import re

import pytest
from celery import chain, chord, group
from prometheus_client.parser import text_string_to_metric_families

from apps.front_ends import HOSTILE, Desk
from apps.front_ends.pressing import confirm, finished, read
from support import Redis, wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def client(desk):
    return desk.client()


def linked_runs(response):
    return re.findall(r'href="/runs/([\w-]+)"', response.text)


def nodes(response):
    return re.findall(r'<g class="node (\w+)"', response.text)


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("failwell_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.expects_log("stopped: access revoked")
def test_from_the_front_page_to_an_example(desk, client):
    outage = desk.outage(3)
    desk.end(desk.case().step("a", "stop"))
    front = read(client.get("/"))
    assert re.search(rf"3 runs {outage.name} in lab.upstream order .*? first .*? last ", front)
    assert front.index(outage.name) < front.index("Expected endings") < front.index("Stop in")
    page = client.get(f"/causes/{outage.cause}")
    assert 'aria-label="3 runs in the last 24 min"' in page.text
    assert "in call_upstream" in read(page)
    assert set(linked_runs(page)) == set(outage.runs)


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/runs?state=broken", 422, "Use one of"),
        ("/runs?since=soon", 422, "such as 12h"),
        ("/runs?cause=zz", 422, "No open cause"),
        ("/runs?task=nothing%00", 200, "No run matches"),
        ("/runs?after=1.1.%00", 200, "no older runs"),
        ("/runs?after=1.99999999999999999999.x", 422, "link to a page is damaged"),
        ("/?after=x", 422, "link to a page is damaged"),
        ("/runs/nope", 404, "no run with the id nope"),
        ("/search?id=nope%00", 200, "No run has that"),
        ("/search?id=%22%22", 422, "no letter or digit"),
        (f"/search?id={'x' * 501}", 422, "at most 500 characters"),
        ("/no-such-page", 404, "Not Found"),
        ("/causes/zz", 404, "No open cause"),
        ("/actions/forgotten", 404, "kept for a day"),
    ],
)
def test_a_mistake_gets_a_page_that_explains(client, path, status, message):
    assert message in read(client.get(path), status)


def test_search_takes_any_id_or_its_start(desk, client):
    case, outage = desk.case(), desk.outage(1)
    one, two = desk.end(case.step("ab1")), desk.end(case.step("ab2"))

    def search(typed):
        return client.get("/search", query_string={"id": typed})

    assert search(f" {one.id[:8].upper()} ").location == f"/runs/{one.id}"
    assert search(case.id("ab2")).location.startswith(f"/runs/{two.id}?step=")
    assert search(outage.cause).location == f"/causes/{outage.cause}"
    choices = re.findall(r'href="/runs/([\w-]+)', search(case.id("ab")).text)
    assert set(choices) == {one.id, two.id}


def test_a_wide_group_is_folded_around_what_went_wrong(desk, client):
    case = desk.case()
    header = [case.step(f"m{n}", "retries" if n == 17 else None) for n in range(20)]
    page = client.get(f"/runs/{desk.end(chord(header, case.step('body'))).id}")
    assert nodes(page) == [*["succeeded"] * 4, "failed", "folded", "skipped"]
    assert page.text.count('class="edge"') == 6
    text = read(page)
    assert "15 more steps" in text
    assert "Traceback" in text
    assert re.search("Attempts .* retried .* retried .* failed", text)


@pytest.mark.expects_log("stopped: access revoked")
def test_a_long_chain_is_folded_and_no_boxes_overlap(desk, client):
    case = desk.case()
    steps = case.steps("abcdefghij")
    fork = group(chain(*case.steps("pq")), case.step("r", "stop"))
    page = client.get(f"/runs/{desk.end(chain(*steps, fork, case.step('z'))).id}")
    assert nodes(page) == ["succeeded", "folded", *["succeeded"] * 3, "stopped", "skipped"]
    width, height = map(int, re.search(r'<rect width="(\d+)" height="(\d+)"', page.text).groups())
    places = [(int(x), int(y)) for x, y in re.findall(r"translate\((\d+) (\d+)\)", page.text)]
    for index, (x, y) in enumerate(places):
        assert all(abs(x - a) > width or abs(y - b) > height for a, b in places[:index])


@pytest.mark.expects_log(r"item \S+ failed: ItemError", r"items: \d+ succeeded")
def test_failed_items_are_listed(desk, client):
    loop = desk.case().task("loop", keys=["ann", "bo", "cy"], behave={"bo": "fail"})
    text = read(client.get(f"/runs/{desk.end(loop).id}"))
    assert "1 failed item Item Error bo ItemError: item bo is bad" in text
    assert "checkpoint=True" in text


def test_a_run_can_be_dismissed_resumed_and_cancelled(desk, client):
    outage = desk.outage(1, gate="never")
    [run] = outage.runs

    def press(verb, **form):
        assert f'"/runs/{run}/{verb}"' in client.get(f"/runs/{run}").text
        return read(client.post(f"/runs/{run}/{verb}", data=form, follow_redirects=True))

    assert "off the list of causes" in press("dismiss")
    press("restore")
    assert outage.cause in desk.causes()
    press("dismiss")
    assert outage.cause not in desk.causes()
    outage.mend()
    assert "It is running again" in press("resume")
    outage.wait("start")
    assert "still running" in read(client.post(f"/runs/{run}/resume"), 422)
    assert "asked to cancel it" in press("cancel", terminate="yes")
    assert desk.ended(run).state == "cancelled"


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_lost_step_is_run_again_only_when_ticked(desk, client):
    case = desk.case()
    run = desk.end(case.step("a", "kill_child")).id
    case.mend()
    path = f"/causes/{desk.cause_of(run)}/resume"
    refused = confirm(client, path, rate="fast", **{"set::name": HOSTILE})
    assert 'name="set::name" value="&#34;&gt;&lt;img' in refused.text
    result = finished(client, confirm(client, path))
    assert "Refused 1" in result
    assert "Tick “Run lost steps again”" in result
    assert "Succeeded 1" in finished(client, confirm(client, path, rerun_lost="yes"))
    assert desk.ended(run).state == "succeeded"


def test_a_bulk_action_shows_its_progress_and_can_be_stopped_and_repeated(desk, client):
    outage = desk.outage(4, gate="go")
    outage.mend()
    path = f"/causes/{outage.cause}/resume"
    assert "not a rate" in read(confirm(client, path, rate="fast"), 422)
    job = confirm(client, path, rate="1/h").location
    wait_for(lambda: "Still running 1 To go 3" in read(client.get(job)), what="the first run")
    assert job in client.get("/actions").text

    desk.client().post(f"{job}/stop")
    assert "It has not touched 3 runs" in read(client.get(job))
    rest = confirm(client, path)
    outage.open()
    assert "Succeeded 3" in finished(client, rest)
    desk.wait_until_gone(outage.cause)
    assert outage.names("start") == [0, 1, 2, 3]


def test_a_causes_resume_can_be_cancelled(desk, client):
    outage = desk.outage(2, gate="never")
    page = f"/causes/{outage.cause}"
    assert f"{page}/cancel" not in client.get(page).text
    outage.mend()
    client.post(f"/runs/{outage.runs[0]}/resume")
    outage.wait("start")
    assert f"{page}/cancel" in client.get(page).text
    cancelling = confirm(client, f"{page}/cancel", terminate="yes")
    assert "Cancelled 1" in finished(client, cancelling)
    assert [desk.ended(run).state for run in outage.runs] == ["cancelled", "failed"]


def test_users_text_stays_text_and_secrets_stay_hidden(desk, client):
    message = f"{HOSTILE}\ud800 hunter2-hunter2"
    outage = desk.outage(1, task=HOSTILE, message=message, password="hunter2-hunter2")
    paths = ["/", "/runs", f"/causes/{outage.cause}", f"/runs/{outage.runs[0]}"]
    shown = [client.get(path) for path in paths]
    shown += [
        client.get(path, query_string={"task": HOSTILE, "id": HOSTILE})
        for path in ("/runs", "/search")
    ]
    shown += [client.get(f"{path}/resume") for path in paths[2:]]
    shown.append(client.get(confirm(client, f"/causes/{outage.cause}/dismiss").location))
    shown.append(client.get("/actions"))
    for page in shown:
        assert "&lt;img src=x" in page.text
        assert not [bad for bad in ("<img src=x", "\x1b", "\u202e", "hunter2") if bad in page.text]


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_metrics_follow_the_journal(desk, client):
    before = samples(client)
    outage = desk.outage(3)
    hostile = desk.outage(1, task=HOSTILE)
    desk.end(desk.case().step("a", "kill_child"))
    after = samples(client)

    def growth(*key):
        return after[key] - before.get(key, 0)

    assert growth("step_endings_total", "failed", "lab.upstream") == 3
    assert growth("lost_steps_total") == 1
    assert growth("open_causes", "failed") == 2
    assert growth("runs", "failed") == 5
    # It may have shrunk, since workers pack ended runs in the background.
    usage = desk.app.failwell_context.store.usage
    wait_for(lambda: samples(client)["journal_bytes",] == usage().bytes > 0, what="the size")
    assert after["workers",] == 1
    assert [n for key, n in after.items() if outage.cause in key or hostile.cause in key] in (
        [3, 1],
        [1, 3],
    )
    assert "\x1b" not in client.get("/metrics").text


def test_an_empty_journal_and_an_unreachable_one():
    with Redis() as server, Desk(server.url, server.url) as desk:
        client = desk.client()
        assert "No runs yet" in read(client.get("/"))
        assert "No runs yet" in read(client.get("/runs"))
        assert samples(client)["open_causes", "failed"] == 0
        server.stop()
        assert f"127.0.0.1:{server.port}/0 does not answer" in read(client.get("/"), 503)
        assert client.get("/metrics").status_code == 503
        server.start()
        assert "No runs yet" in read(client.get("/"))
