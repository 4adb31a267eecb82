"""Looking: on the dashboard's own server with Redis, and in Django with PostgreSQL."""

import re
import threading
from html import unescape

import pytest
from celery import chain, chord
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from werkzeug.serving import make_server

import failwell
from apps.front_ends.pressing import read
from failwell.operate import browse, paging
from failwell.operate import search as searching
from failwell.web import pages, wsgi_app
from support import wait_for

pytestmark = pytest.mark.worker

SETTINGS = {"failwell_stalled_after": "1s"}


@pytest.fixture(scope="module")
def desk(at_work):
    return at_work.desk


@pytest.fixture(scope="module")
def client(desk):
    return desk.client()


def rows(response, table="runs"):
    return re.findall(rf'<tr id="{table}-([\w-]+)"', response.text)


def onward(response):
    found = re.search('rel="next" href="([^"#]*)', response.text)
    return found and unescape(found[1])


def search(client, typed):
    return client.get("/search", query_string={"id": typed})


def fail_again(desk, *runs):
    for run in runs:
        desk.resume(run)
        desk.ended(run)


def js(me, script, *arguments):
    return me.browser.execute_script(script, *arguments)


def update(me):
    """As when the browser comes back online, which spares the wait for the next turn."""
    js(me, "dispatchEvent(new Event('online'))")


def test_search_opens_only_what_is_certain(desk, client):
    case = desk.case()
    wanted = desk.end(case.step("wanted", order=137))
    other = desk.end(case.step("other", order=1370).set(task_id="137c0ffee-1"))
    page = search(client, "137")
    assert (rows(page), other.id in rows(page, "by-id")) == ([wanted.id], True)
    assert "order=<mark>137</mark>" in page.text
    assert "step or group id 137c0ffee-1" in read(page)
    assert client.get("/runs/137").status_code == 404
    assert rows(search(client, "137c0ff"), "by-id") == [other.id]
    assert search(client, " 137C0FFE ").location.startswith(f"/runs/{other.id}?step=137c0ffee-1#")
    assert search(client, wanted.id[:8]).location == f"/runs/{wanted.id}"

    twin = desk.end(case.step("twin").set(task_id="137c0ffee-2"))
    assert set(rows(search(client, "137c0ffe"), "by-id")) == {other.id, twin.id}
    keyed = desk.ended(failwell.start(case.step("keyed"), key=137, app=desk.app))
    assert search(client, "137").location == f"/runs/{keyed.id}"
    assert "Key 137" in read(client.get(f"/runs/{keyed.id}"))
    # One run's key and another's id.
    clash = desk.end(case.step("clash").set(task_id="137"))
    assert set(rows(search(client, "137"), "by-id")) == {keyed.id, clash.id}


def test_search_says_when_there_is_more(desk, client, monkeypatch):
    monkeypatch.setattr(pages, "RUNS", 7)
    case = desk.case()
    sent = [case.step(f"n{n}", colour="teal").set(task_id=f"z{n}z").delay() for n in range(11)]
    runs = [desk.ended(result).id for result in sent]
    assert "only some of them" in read(search(client, "z"))
    first = search(client, "colour=teal")
    assert "7 runs, and there are older ones" in read(first)
    assert sorted(rows(first) + rows(client.get(onward(first)))) == sorted(runs)


@pytest.fixture
def in_parts(monkeypatch):
    """Each part of a search reads two runs."""
    monkeypatch.setattr(pages, "SEARCH_TIME", 0)
    monkeypatch.setattr(searching, "_FIRST_PAGE", 2)


def test_a_long_search_says_so_and_goes_on_by_its_link(desk, client, in_parts, monkeypatch):
    def parts(address):
        yield (page := client.get(address))
        if link := re.search('id="onward" href="([^"]*)', page.text):
            assert "Still looking" in read(page)
            assert "No run has" not in read(page)
            yield from parts(unescape(link[1]))

    outage = desk.outage(1, message=(word := desk.case().name))
    for _ in range(4):
        outage.runs += desk.more(outage, 1, message=word)
    walk = parts(f"/search?id={word}")
    first = next(walk)
    assert "2 runs so far" in read(first)
    fail_again(desk, outage.runs[0])  # It moves to where the search has been.
    *rest, last = walk
    assert [run for page in (first, *rest, last) for run in rows(page)] == outage.runs[::-1]
    assert re.search("errors 5 runs (?!so far)", read(last))
    assert "No run has that" in read([*parts("/search?id=nowhere")][-1])

    monkeypatch.setattr(pages, "RUNS", 4)
    *_, full = parts(f"/search?id={word}")
    assert "4 runs, and older ones may match too" in read(full)
    assert [run for page in parts(onward(full)) for run in rows(page)] == [outage.runs[1]]


def test_a_long_search_goes_on_by_itself_or_says_that_it_has_stopped(desk, me, in_parts):
    outage = desk.outage(5, message=(word := desk.case().name))
    desk.outage(2)
    refusing = threading.Event()
    site = wsgi_app(desk.app, authorize=lambda one: not (refusing.is_set() and "part" in one.args))
    server = make_server("127.0.0.1", 0, site, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        refusing.set()
        me.browser.get(f"http://127.0.0.1:{server.port}/search?id={word}")
        me.sees("The search has stopped short", "Keep looking")
        refusing.clear()
        me.browser.refresh()
        wait_for(lambda: "errors 5 runs Run" in me.text(), what="the whole search")
        assert "looking" not in me.text()
        listed = js(me, "return [...document.querySelectorAll('tbody tr')].map((row) => row.id)")
        assert sorted(listed) == sorted(f"runs-{run}" for run in outage.runs)
    finally:
        server.shutdown()
        server.server_close()


def test_paging_misses_and_repeats_no_run(desk, client, monkeypatch):
    monkeypatch.setattr(pages, "RUNS", 2)
    outage = desk.outage(1)
    for _ in range(5):
        outage.runs += desk.more(outage, 1)
    page = client.get(f"/runs?cause={outage.cause}&state=FAILED")
    second, listed = onward(page), rows(page)
    while address := onward(page):
        desk.more(outage, 1)
        fail_again(desk, listed[0], *[run for run in outage.runs if run not in listed][:1])
        page = client.get(address)
        listed += rows(page)
    assert listed == outage.runs[::-1]
    monkeypatch.setattr(paging, "MOVED", 1)
    assert "some may be missing" in read(client.get(second))


def test_paging_misses_no_cause_that_grows(desk, client, monkeypatch):
    monkeypatch.setattr(pages, "CAUSES", 1)
    desk.outage(1), desk.outage(2)
    small = desk.outage(1)
    known = [id for id, one in desk.causes().items() if not one["expected"]]
    address, listed = "/", []
    while address:
        page = client.get(address)
        listed += re.findall(r'id="cause-(\w+)"', page.text.partition("Expected endings")[0])
        address = onward(page)
        if len(listed) == 1:
            desk.more(small, desk.causes()[known[0]]["runs"])
    assert listed == known


def test_a_resume_that_fails_again_moves_only_last_seen(desk, client, monkeypatch):
    outage = desk.outage(2)
    before = desk.causes()[outage.cause]
    between = desk.store.now() + 1
    fail_again(desk, *outage.runs, outage.runs[0])
    after = desk.causes()[outage.cause]
    assert (after["first"], after["last"] > before["last"]) == (before["first"], True)
    with monkeypatch.context() as patch:
        # The last bar then begins between the two failures.
        patch.setattr(desk.store, "now", lambda: between + 60_000)
        context = desk.app.failwell_context
        [cause] = [one for one in browse.causes(context) if one.id == outage.cause]
        assert browse.histograms(context, [cause])[cause.id].bars[-2:] == [2, 0]

    outage.mend()
    for run in outage.runs:
        desk.resume(run)
    desk.wait_until_gone(outage.cause)
    assert desk.store.count([f"first:{outage.cause}", f"again:{outage.cause}"]) == [[0], [0]]
    assert "no open runs" in read(client.get(f"/causes/{outage.cause}"))
    assert "No run matches" in read(client.get(f"/runs?cause={outage.cause}"))


@pytest.mark.expects_log(r"item \S+ failed: ItemError", r"items: \d+ succeeded")
def test_a_loops_cause_counts_its_items(desk, client, monkeypatch):
    loop = desk.case().task(
        "loop", keys=[*range(53)], behave={"*": "fail", "0": None}, max_failures=99
    )
    run, _ = desk.end(loop), desk.end(loop.clone().set(task_id=None))
    for path in ("/", f"/causes/{desk.cause_of(run.id)}"):
        assert re.search("(?<!least) 104 failed items", read(client.get(path)))
    page = client.get(f"/runs/{run.id}")
    assert "What went wrong partial lab.loop" in read(page)
    rest = read(client.get(unescape(re.search('href="([^"#]*items=[^"#]*)', page.text)[1])))
    assert "52 failed items 51 to 52 Item Error 51 ItemError" in rest
    monkeypatch.setattr(pages, "_COUNTED", 1)
    assert "at least 53 failed items" in read(client.get("/"))


def test_the_task_filter_knows_a_step_that_never_ran(desk, client):
    case = desk.case()
    run = desk.end(chain(case.step("a", "exception"), case.step("b", task="silent")))
    page = client.get("/runs?task=silent")
    assert (rows(page), '<option value="lab.silent">' in page.text) == ([run.id], True)
    assert '<div class="clip" title="lab.step">' in page.text


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_run_shows_what_is_lost_due_and_undone(desk, client):
    case = desk.case()
    lost = desk.end(case.step("a", "kill_child")).id
    for path in (f"/runs/{lost}", f"/causes/{desk.cause_of(lost)}"):
        assert "may already have done its work" in read(client.get(path))

    waiting = failwell.start(case.step("later").set(countdown=9000), deadline="9h", app=desk.app)
    text = read(client.get(f"/runs/{desk.seen(waiting).id}"))
    assert ("Deadline in 8 h" in text, "due in 2 h" in text) == (True, True)
    desk.cancel(waiting)

    charge = failwell.undoable(case.step("charge"), undo=case.step("refund"))
    order = desk.end(chain(charge, case.step("ship", "exception"))).id
    failwell.roll_back(order, app=desk.app)
    desk.ended(order)
    text = read(client.get(f"/runs/{order}"))
    assert re.search("Undo steps succeeded .*'refund'.* Undoes .* Other steps .* History", text)


def test_a_wide_chord_puts_failures_first_and_opens_at_a_step(desk, client, me, monkeypatch):
    case = desk.case()
    members = [case.step(f"m{n}", "exception" if n in (60, 103) else None) for n in range(110)]
    run = desk.end(chord(members, case.step("body")))
    me.visit("/")
    me.browser.find_element(By.ID, "search").send_keys(case.id("m108"), Keys.ENTER)
    me.sees("What went wrong")
    names = re.findall(r"name='(\w+)'", me.text())
    assert list(dict.fromkeys(names))[:3] == ["m60", "m103", "m0"]
    place = """
        const step = document.querySelector('.sought'), box = step.getBoundingClientRect();
        return [step.open, box.top >= 0 && box.bottom <= innerHeight, step.innerText]"""
    wait_for(lambda: js(me, place)[:2] == [True, True], what="the step, open and in view")
    assert case.id("m108") in js(me, place)[2]
    assert "…name='m108'" in js(me, "return document.querySelector('[data-sought]').textContent")

    def listed(address):
        page = client.get(address)
        more = onward(page)
        return re.findall(r'<details id="(step-\w+)', page.text) + (listed(more) if more else [])

    assert len(set(listed(f"/runs/{run.id}"))) == 111
    monkeypatch.setattr(pages, "STEPS", 1)
    second = client.get(onward(client.get(f"/runs/{run.id}")))
    assert re.search("What went wrong 1 of 2 failed [^)]*?name='m103'", read(second))


def test_an_update_leaves_what_is_open_or_selected(desk, me):
    case = desk.case()
    steps = case.step("a", "exception"), case.step("b", gate="1"), case.step("c", gate="2")
    result = chord([steps[0], chain(*steps[1:])], case.step("z")).delay()
    run = desk.seen(result, lambda run: run.counts.keys() >= {"failed", "running"})
    me.visit(f"/runs/{run.id}")
    me.browser.find_element(By.CSS_SELECTOR, ".full summary").click()
    me.browser.find_element(By.CSS_SELECTOR, "#steps summary").send_keys(Keys.ENTER)
    js(me, "getSelection().selectAllChildren(document.querySelector('.full pre'))")
    selected = js(me, "return getSelection().toString()")
    case.open("1")
    me.sees("1 succeeded", "Live")
    case.open("2")
    me.sees("2 succeeded", "Ended", "Live", case.id("b"))
    assert "trace_task" in selected
    assert js(me, "return getSelection().toString()") == selected

    js(me, "getSelection().selectAllChildren(document.querySelector('#facts dl'))")
    case.mend()
    desk.resume(run.id)
    desk.ended(run.id)
    js(me, "getSelection().selectAllChildren(document.querySelector('h1'))")
    update(me)
    me.sees("It succeeded", "Partly paused", "trace_task")
    assert js(me, "return getSelection().toString()").endswith("failed")
    js(me, "getSelection().empty()")
    me.browser.find_element(By.CSS_SELECTOR, ".full summary").click()
    update(me)
    me.sees("Live")
    assert js(me, "return document.querySelector('h1').innerText").endswith("succeeded")
    assert "What went wrong" not in me.text()


def test_back_shows_the_filter_of_its_list(me):
    me.visit("/runs?since=1h")
    field = me.browser.find_element(By.NAME, "since")
    field.clear()
    field.send_keys("12", Keys.ENTER)
    me.sees("needs a unit")
    me.browser.back()
    typed = "return document.querySelector('[name=since]').value"
    wait_for(lambda: js(me, typed) == "1h", what="the first filter")


def test_a_phone_shows_the_end_of_an_error(desk, me):
    outage = desk.outage(1, message=f"{'a long story ' * 15}the end")
    cut = """
        const words = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
        for (let text; text = words.nextNode();) {
            const at = text.data.lastIndexOf('the end'), end = new Range();
            if (at < 0 || !text.parentElement.checkVisibility()) continue;
            end.setStart(text, at), end.setEnd(text, at + 7);
            const box = end.getBoundingClientRect();
            const own = text.parentElement.getBoundingClientRect();
            found.push(box.right > innerWidth || box.bottom > own.bottom + 1);
        }
        return [...new Set(found)]"""
    me.resize(360, 700)
    for path in ("/", "/runs", f"/causes/{outage.cause}", f"/runs/{outage.runs[0]}"):
        me.visit(path)
        assert js(me, cut) == [False], path


@pytest.mark.expects_log(r"item \S+ failed: ItemError", r"items: \d+ succeeded")
def test_a_loops_progress_is_followed(desk, me):
    case = desk.case()
    behave = {"a": "fail", "c": "hang"}
    run = desk.seen(case.task("loop", keys=[*"abc"], behave=behave).delay())
    me.visit(f"/runs/{run.id}")
    try:
        me.sees("2 items so far, 1 failed")
    finally:
        failwell.cancel(run.id, terminate=True, app=desk.app)
    desk.ended(run.id)


def test_a_page_says_when_it_is_not_current(desk, me):
    me.visit("/")
    outage = desk.outage(1)
    me.sees(outage.name, "Live")
    me.browser.set_network_conditions(offline=True, latency=0, throughput=-1)
    try:
        me.sees("Not current", "This page is as it was at")
    finally:
        me.browser.delete_network_conditions()
    me.sees("Live")

    me.server.kill()
    update(me)
    me.sees("Not current", "does not answer", outage.name)
    me.start(sign_in=False)
    update(me)
    # The dashboard's own server has a new token at each start.
    me.sees("Live" if me.in_django else "Its token signs you in")
    me.sign_in()


def test_stalled_runs_are_resumed_to_their_end(me):
    desk, cases = me.desk, [me.desk.case(), me.desk.case()]
    with desk.app.connection() as broker:
        for case in cases:
            case.sent = (case.step("a") | case.step("b").set(queue="gone") | case.step("c")).delay()
            wait_for(lambda: broker.default_channel.queue_purge("gone"), what="its message")
    desk.app.control.add_consumer("gone")
    one, other = (
        desk.seen(case.sent, lambda run: run.stalled and run.stalled.reason == "message_gone").id
        for case in cases
    )
    me.visit(f"/runs/{one}")
    me.sees("its message is gone")
    me.control("Resume").click()
    me.sees("It succeeded.", "3 succeeded")
    me.visit(f"/causes/{desk.cause_of(other)}")
    me.open("Resume all")
    me.agree()
    me.sees("all succeeded", "Succeeded 1")
    for case in cases:
        assert (case.sent.get(timeout=30), case.names("start")) == ("c(b(a()))", ["a", "b", "c"])


def test_with_no_worker_a_run_shows_its_stall(desk, me):
    me.worker.stop()
    run = desk.seen(failwell.start(desk.case().step("a").set(queue="nobody"), app=desk.app))
    me.visit(f"/runs/{run.id}")
    me.sees("What went wrong stalled lab.step", "nothing consumes the queue 'nobody'")
    me.visit("/")
    me.sees("no live worker", "NoConsumer")
    assert re.search(f"{run.id[:8]} stalled", me.text())
