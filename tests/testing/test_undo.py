"""``undoable`` and ``roll_back``, in the test worker."""

from contextlib import contextmanager

import pytest
from celery import chain, chord, group
from celery.exceptions import Ignore, Reject
from celery.worker.state import active_requests
from cryptography.fernet import Fernet
from kombu.exceptions import OperationalError

import failwell
from apps.in_memory import build
from failwell import CannotResume, FailwellError, allow_failure, points, signals, undoable
from failwell.adapters.brokers.republishing import republish
from failwell.context import AppContext
from failwell.core import records
from failwell.core.ticket import Ticket, deadline_in
from failwell.engine.stalls import halting
from failwell.engine.start import deadlines
from failwell.engine.step import orphans
from failwell.engine.step.attempt import Attempt
from failwell.maintenance import stalls
from failwell.maintenance.upkeep import Upkeep
from failwell.operate import browse, dismiss
from failwell.retention import pruner
from failwell.store.interface import Change
from failwell.testing import Worker

pytestmark = [
    pytest.mark.worker,
    pytest.mark.expects_log("raised unexpected", "is lost", "no errback ran", "cannot be rolled"),
]


def build_shop(**settings):
    shop = build(**settings)
    shop.undone, shop.endings, shop.during = [], [], {}

    @shop.task(bind=True)
    def book(self, *_, name):
        shop.during.pop(name, lambda task: None)(self)
        return name

    @shop.task(bind=True)
    def unbook(self, result, tag=""):
        shop.during.pop(f"un{result}", lambda task: None)(self)
        shop.undone.append(f"{tag}{result}")

    @shop.task
    def ship(*_):
        raise ValueError("no courier")

    @shop.task
    def ended(summary):
        shop.endings.append(summary["state"])

    shop.book, shop.unbook, shop.ship, shop.ended = book, unbook, ship, ended
    shop.plain = lambda name: book.s(name=name).set(task_id=name)
    shop.step = lambda name: undoable(shop.plain(name), undo=unbook.s())
    shop.order = lambda: failwell.on_end(shop.step("a") | shop.step("b") | ship.s(), ended)
    shop.report = lambda: failwell.report("a", app=shop.app)
    shop.roll_back = lambda **answers: failwell.roll_back("a", app=shop.app, **answers)
    shop.resume = lambda **options: failwell.resume("a", app=shop.app, **options)
    shop.context = AppContext.of(shop.app)
    return shop


@pytest.fixture
def shop():
    return build_shop()


def play(worker, workflow, **options):
    failwell.start(workflow, **options)
    worker.drain()


def record(shop):
    return shop.context.store.load(shop.report().id)


def refused(shop, match, **answers):
    before = record(shop)
    with pytest.raises(FailwellError, match=match):
        shop.roll_back(**answers)
    after = record(shop)
    assert (after.version, after.fields, after.blobs) == (
        before.version,
        before.fields,
        before.blobs,
    )


def undone(shop, worker, **answers):
    shop.roll_back(**answers)
    worker.drain()
    assert shop.report().state == "rolled_back"
    return shop.undone


@contextmanager
def once_at(point, fault):
    def strike():
        points.disarm(point)
        struck.append(point)
        fault()

    struck = []
    points.arm(point, strike)
    try:
        yield
    finally:
        if not struck:
            points.disarm(point)
    assert struck


def throw(error):
    def fault(*_):
        raise error

    return fault


def test_a_failure_undoes_nothing_until_asked_and_then_last_first_for_good(shop, worker):
    shop.order().delay()
    worker.drain()
    assert (shop.report().state, shop.undone, shop.endings) == ("failed", [], ["failed"])
    shop.app.AsyncResult("b").forget()  # As result_expires does.

    shop.roll_back()
    assert shop.report().state == "running"
    refused(shop, "has begun already")
    with pytest.raises(CannotResume):
        shop.resume()
    worker.drain()

    run = shop.report()
    assert (run.state, shop.undone, shop.endings[1:]) == (
        "rolled_back",
        ["b", "a"],
        ["rolled_back"],
    )
    assert [(step.task, step.state) for step in run.tree[2:]] == [
        ("ship", "failed"),
        ("unbook", "succeeded"),
        ("unbook", "succeeded"),
    ]
    assert (run.cause.task, run.steps[3].notes, run.gaps) == ("ship", ["Undoes book[b]."], False)
    assert [entry.action for entry in run.history] == ["roll_back"]
    assert failwell.report(run.steps[4].id, app=shop.app).id == run.id
    assert [one.id for one in failwell.runs(state="Rolled back", app=shop.app)] == [run.id]
    assert (shop.context.store.causes(), record(shop).blobs) == ([], set())
    refused(shop, "rolled back already")
    with pytest.raises(CannotResume, match="rolled back, for good"):
        shop.resume()


def whole(shop, workflow):
    return undoable(workflow, undo=shop.unbook.s(tag="whole "))


def replaced(shop, by):
    shop.during["a"] = lambda task: task.replace(by)
    return shop.step("a")


def broken(shop, name):
    shop.during[name] = throw(ValueError(name))
    return shop.step(name)


def retried(shop):
    shop.during["a"] = lambda task: task.retry(countdown=60)
    return shop.step("a")


def resent(shop, then=lambda task: None):
    def log_in_first(task):
        shop.during["a"] = then
        chain(shop.plain("login"), task.signature_from_request()).delay()
        raise Ignore

    shop.during["a"] = log_in_first
    return shop.step("a")


def unnamed(shop, name):
    return undoable(shop.book.s(name=name), undo=shop.unbook)


#: Each workflow before ``ship``, and the waves in which it is undone.
SHAPES = {
    "chord": (lambda s: s.step("a") | chord([s.step("b"), s.step("c")], s.step("d")), "d b,c a"),
    "nested chords": (
        lambda s: chord(
            [s.step("a") | s.step("b"), chord([s.step("c"), s.plain("x")], s.step("d"))],
            s.step("e"),
        ),
        "e b,d a,c",
    ),
    "failed member": (lambda s: group(s.step("a"), broken(s, "b"), s.step("c")), "a,c"),
    "around a group": (lambda s: undoable(group(s.plain("a"), s.plain("b")), s.unbook.s()), "a,b"),
    "around a chain": (lambda s: whole(s, s.plain("a") | s.plain("b")), "whole_b"),
    "around a chord": (
        lambda s: whole(s, chord([s.plain("a"), s.plain("b")], s.plain("c"))),
        "whole_c",
    ),
    "around a chain to a group": (
        lambda s: whole(s, s.plain("a") | group(s.plain("b"), s.plain("c"))),
        "whole_['b',_'c']",
    ),
    "around undoables": (lambda s: whole(s, s.step("a") | s.step("b")), "whole_b b a"),
    "around a chain that failed": (lambda s: whole(s, s.step("a") | broken(s, "b")), "a"),
    "replaced by a task": (lambda s: replaced(s, s.book.s(name="b")), "b"),
    "replaced by a chain": (lambda s: replaced(s, unnamed(s, "b") | s.book.s(name="c")), "c b"),
    "replaced by a group": (
        lambda s: replaced(s, group(unnamed(s, "b"), s.book.s(name="c"))),
        "['b',_'c'] b",
    ),
    "replaced by an empty group": (lambda s: replaced(s, group(app=s.app)), "[]"),
    "retried": (retried, "a"),
    "resent": (resent, "a"),
    "resent and allowed": (
        lambda s: allow_failure(resent(s, then=throw(ValueError()))) | s.step("b"),
        "b",
    ),
    "link": (lambda s: s.step("a").set(link=[unnamed(s, "b")]), "b a"),
    "allowed failure": (lambda s: s.step("a") | allow_failure(broken(s, "b")) | s.step("c"), "c a"),
    "allowed whole": (
        lambda s: s.step("a") | whole(s, allow_failure(broken(s, "b") | s.plain("c"))),
        "a",
    ),
    "allowed last of a whole": (
        lambda s: whole(s, s.plain("a") | allow_failure(broken(s, "b"), default="none")),
        "whole_none",
    ),
    "immutable undo": (lambda s: undoable(s.plain("a"), undo=s.unbook.si("own")), "own"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_step_that_succeeded_is_undone_once_after_all_later_ones(shop, worker, shape):
    make, waves = SHAPES[shape]
    play(worker, chain(make(shop), shop.ship.s()), roll_back=True)

    run, left = shop.report(), [one.replace(" ", "_") for one in shop.undone]
    assert (run.state, run.history[0].by, run.gaps) == ("rolled_back", "failwell", False)
    for wave in waves.split():
        members = [wave] if "[" in wave else wave.split(",")
        assert sorted(left[: len(members)]) == members
        del left[: len(members)]
    assert left == []


def test_a_run_that_succeeds_keeps_nothing_and_one_without_undos_saves_nothing(shop, worker):
    play(worker, shop.step("a") | shop.step("b"), roll_back=True)
    assert (shop.report().state, record(shop).blobs, shop.undone) == ("succeeded", set(), [])
    refused(shop, "has ended as succeeded")

    play(worker, shop.plain("a") | shop.ship.s())
    assert "undo" not in str(record(shop).fields).replace("test_undo", "").replace("/undo/", "")
    assert {name[:2] for name in record(shop).blobs} == {records.MESSAGE}
    refused(shop, "none of its steps is undoable")


def test_an_undo_has_its_own_queue_and_retries_under_one_id(shop, worker):
    shop.during["una"] = lambda task: task.retry(countdown=60)
    step = undoable(shop.plain("a"), undo=shop.unbook.s().set(queue="refunds"))
    play(worker, step | shop.ship.s(), roll_back=True)

    calls = [(call.id, call.queue, call.retries) for call in worker.calls if call.task == "unbook"]
    undo = shop.report().steps[-1].id
    assert calls == [(undo, "refunds", 0), (undo, "refunds", 1)]


def test_an_undo_may_replace_itself_and_the_next_waits_for_all_of_that(shop, worker):
    rest = chord([shop.unbook.si("b1"), shop.unbook.si("b2")], shop.unbook.si("b3"))
    shop.during["unb"] = lambda task: task.replace(rest)
    worker.fail(shop.unbook, when=lambda call: call.args == ("b2",))
    play(worker, shop.order(), roll_back=True)
    assert (shop.report().state, shop.undone) == ("failed", ["b1"])
    shop.resume()
    worker.drain()
    assert (shop.report().state, shop.undone) == ("rolled_back", ["b1", "b2", "b3", "a"])


@pytest.mark.parametrize("blow", ["fail", "lose"])
def test_a_resume_goes_on_backwards_from_an_undo_that_went_wrong(shop, worker, blow):
    play(worker, shop.order(), deadline="1h")
    getattr(worker, blow)(shop.unbook)
    shop.roll_back()
    worker.drain()

    run = shop.report()
    assert (run.state, run.cause.task, run.steps[-1].state) == ("failed", "unbook", "skipped")
    assert ["unbook" in cause.info for cause in shop.context.store.causes()] == [True]
    assert shop.app.AsyncResult(run.steps[-1].id).state == "FAILURE"
    refused(shop, "Resume it")
    with pytest.raises(CannotResume, match="not a step that went wrong"):
        shop.resume(done={run.steps[2].id: "shipped"})

    assert shop.resume(rerun_lost=True).get() is None
    assert (shop.report().state, shop.undone) == ("rolled_back", ["b", "a"])
    assert (shop.endings, worker.ran.count("ship")) == (["failed", "failed", "rolled_back"], 1)


@pytest.mark.expects_log("was not sent")
def test_an_undo_that_cannot_be_sent_fails_and_is_sent_by_a_resume(shop, worker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shop.unbook, "apply_async", throw(TypeError("wrong arguments")))
        play(worker, shop.order(), roll_back=True)
    assert (shop.report().state, shop.report().cause.error.type) == ("failed", "TypeError")
    shop.resume()
    worker.drain()
    assert (shop.report().state, shop.undone) == ("rolled_back", ["b", "a"])


def test_a_repeated_cancel_does_not_stop_the_undos_of_the_first(shop, worker):
    def cancel(task):
        answers.append(failwell.cancel("a", app=shop.app))

    answers, shop.during["b"], shop.during["unb"] = [], cancel, cancel
    play(worker, shop.order(), roll_back=True)
    assert (answers, shop.report().state, shop.undone) == ([True, False], "rolled_back", ["b", "a"])


@pytest.mark.parametrize("halt", [halting.halt, deadlines.end])
def test_a_halt_that_read_the_run_before_it_turned_round_spares_the_undos(shop, worker, halt):
    failwell.start(shop.order(), roll_back=True, deadline="1h")
    stale = record(shop)
    while worker.step().task != "ship":
        pass
    halt(shop.context, stale)
    worker.drain()
    assert (shop.report().state, shop.undone) == ("rolled_back", ["b", "a"])


def test_a_stalled_undo_can_be_cancelled_and_resumed(shop, worker):
    shop.app.control.cancel_consumer("refunds")
    step = undoable(shop.plain("b"), undo=shop.unbook.s().set(queue="refunds"))
    play(worker, shop.step("a") | step | shop.ship.s(), roll_back=True)
    assert shop.report().stalled.task == "unbook"
    assert failwell.cancel("a", app=shop.app)
    assert (shop.report().state, shop.undone) == ("cancelled", [])
    shop.app.control.add_consumer("refunds")
    shop.resume()
    worker.drain()
    assert (shop.report().state, shop.undone) == ("rolled_back", ["b", "a"])


def test_the_first_copy_of_a_stalled_step_does_not_run_after_a_roll_back(shop, worker):
    shop.app.control.cancel_consumer("far")
    play(worker, shop.step("a") | shop.step("b").set(queue="far"), roll_back=True)
    assert shop.report().stalled
    failwell.cancel("a", app=shop.app)
    shop.app.control.add_consumer("far")
    worker.drain()
    assert (shop.report().state, worker.ran) == ("rolled_back", ["book", "unbook"])


@pytest.mark.expects_log("finished late", "has done its work, after")
def test_a_step_that_finishes_after_it_was_given_as_not_done_is_reported(shop, worker):
    def stand_still(task):
        shop.context.store.beat(shop.context.worker.id, "{}", 0)
        run = record(shop)
        [held] = [key for key, state in run.step_states.items() if state.busy]
        orphans.rescue(orphans.revive(shop.context, run, held), run)
        shop.roll_back(not_done=["b"])
        Attempt.current().doubt()

    shop.during["b"] = stand_still
    play(worker, shop.order())
    run = shop.report()
    assert (run.state, shop.undone, "ship" in worker.ran) == ("rolled_back", ["a"], False)
    assert run.notes == ["book[b] finished after it was given up, and has not been undone."]


def test_a_result_is_saved_in_the_format_of_its_message():
    shop = build_shop(
        accept_content=["pickle"], task_serializer="pickle", result_serializer="pickle"
    )
    step = undoable(shop.task(lambda: {1}).s().set(task_id="a"), shop.unbook)
    with Worker(shop.app) as worker:
        play(worker, step | shop.ship.s(), roll_back=True)
        assert (shop.report().state, shop.undone) == ("rolled_back", ["{1}"])


def kill(shop):
    shop.during["b"] = lambda task: failwell.cancel("a", terminate=True, app=shop.app)


DOUBTS = {
    "was lost": lambda shop, worker: worker.lose(shop.book, when=lambda call: call.id == "b"),
    "time limit": lambda shop, worker: worker.time_out(shop.book, when=lambda call: call.id == "b"),
    "cancelled after it had begun": lambda shop, worker: kill(shop),
}


@pytest.mark.expects_log("time limit", "TimeLimitExceeded")
@pytest.mark.parametrize("doubt", DOUBTS)
@pytest.mark.parametrize("done", [True, False])
def test_a_step_that_may_have_done_its_work_waits_for_a_person(shop, worker, doubt, done):
    DOUBTS[doubt](shop, worker)
    play(worker, shop.order(), roll_back=True)
    assert shop.undone == []
    assert "did not roll back by itself: its step book[b] was" in str(shop.report())
    refused(shop, rf"book\[b\] .*{doubt}.*not_done")
    refused(shop, "both", done={"b": 1}, not_done=["b"])
    refused(shop, "none of its steps", not_done=["b", "z"])
    refused(shop, r"book\[a\] has done its work", not_done=["a", "b"])
    refused(shop, "cannot be given the result", done={"b": object()})

    answers = {"done": {" B ": "found"}} if done else {"not_done": "b"}
    assert undone(shop, worker, **answers) == ["found"] * done + ["a"]
    assert "book[b] is taken as" in shop.report().history[-1].detail


@pytest.mark.expects_log("out of stock")
def test_a_refused_roll_back_is_a_cause_and_alerts_until_a_person_has_decided(shop, worker):
    def causes():
        return {(one.kind, one.type) for one in browse.causes(shop.context) if not one.expected}

    def alert(cause, run_id, **_):
        alerts.append((cause["type"], run_id))

    alerts = []
    signals.cause_opened.connect(alert, sender=shop.app)
    # With nothing to undo, nobody is needed.
    shop.during["x"] = throw(failwell.Stop("out of stock"))
    play(worker, shop.plain("x"), roll_back=True)
    kill(shop)
    play(worker, shop.order(), roll_back=True)
    run, waiting = shop.report(), {("failed", "RollBackRefused")}
    assert (run.state, causes(), alerts) == ("cancelled", waiting, [("RollBackRefused", run.id)])
    dismiss.dismiss(shop.context, record(shop))
    assert causes() == set()
    dismiss.restore(shop.context, record(shop))
    assert causes() == waiting
    assert (undone(shop, worker, not_done="b"), causes()) == (["a"], set())


def test_a_lost_step_stops_it_though_it_has_no_undo_or_was_allowed(shop, worker):
    worker.lose(shop.book, when=lambda call: call.id == "b")
    play(worker, shop.step("a") | allow_failure(shop.plain("b")) | shop.ship.s())
    refused(shop, r"book\[b\] was lost")
    refused(shop, r"ship\S+ is in no doubt", not_done=["b", shop.report().cause])
    assert undone(shop, worker, done={"b": None}) == ["a"]


@pytest.mark.parametrize("retries", [0, 1])
def test_a_crash_is_not_forgotten_when_a_later_delivery_fails(shop, worker, retries):
    @shop.task(bind=True, acks_late=True)
    def charge(self, _):
        if self.request.retries < retries:
            self.retry()
        raise ValueError("declined")

    worker.lose(charge)
    play(worker, shop.step("a") | undoable(charge.s(), shop.unbook))
    assert shop.report().cause.error.type == "ValueError"
    refused(shop, r"charge\S+ was lost")


def test_a_delivery_that_a_cold_shutdown_cut_off_is_not_forgotten_either(shop, worker):
    def shut_down(task):
        shop.during["b"] = throw(ValueError("charged already"))
        [request] = [one for one in active_requests if one.id == "b"]
        request.cancel(worker._node.pool)
        worker.lose_now()

    shop.book.acks_late, shop.during["b"] = True, shut_down
    play(worker, shop.order(), roll_back=True)
    assert (shop.report().state, shop.report().cause.error.type) == ("failed", "ValueError")
    refused(shop, r"book\[b\] was lost")
    assert undone(shop, worker, done={"b": "found"}) == ["found", "a"]


def taken_by_a_stranger(shop):
    """The note that the search for stalls leaves, where a plain worker shares the queue."""
    run = record(shop)
    note = records.dump(run.get(records.STALLED) | {"shared": True})
    shop.context.store.update(run.head.id, Change(fields={records.STALLED: note}))


def test_a_cancelled_step_that_a_plain_worker_may_have_run_waits_for_a_person(shop, worker):
    shop.app.control.cancel_consumer("far")
    play(worker, shop.step("a") | shop.step("b").set(queue="far"), roll_back=True)
    taken_by_a_stranger(shop)
    failwell.cancel("a", app=shop.app)
    worker.drain()
    assert (shop.report().state, shop.undone) == ("cancelled", [])
    assert undone(shop, worker, done={"b": "found"}) == ["found", "a"]


@pytest.mark.parametrize("how", ["another service", "cancel"])
def test_an_undo_that_may_have_run_unseen_is_neither_trusted_nor_repeated(shop, worker, how):
    shop.app.control.cancel_consumer("far")
    step = undoable(shop.plain("b"), undo=shop.unbook.s().set(queue="far"))
    play(worker, shop.step("a") | step | shop.ship.s(), roll_back=True)
    if how == "cancel":
        taken_by_a_stranger(shop)
        failwell.cancel("a", app=shop.app)
    else:
        [(_, undo)] = record(shop).open_attempts()
        stalls._close_as_elsewhere(shop.context, record(shop), undo.step_key)
    worker.drain()
    run = shop.report()
    assert (run.state, run.cause.state, shop.undone) == ("failed", "lost", [])
    with pytest.raises(CannotResume, match="rerun_lost"):
        shop.resume()
    shop.resume(done={run.cause.id: None})
    worker.drain()
    assert (shop.report().state, shop.undone) == ("rolled_back", ["a"])


@pytest.mark.expects_log("passed its deadline", "finished late")
def test_a_run_that_a_person_has_dismissed_does_not_roll_back_by_itself(shop, worker):
    """They may have undone it by hand, as its refusal says."""

    def overrun(task):
        deadlines.end(shop.context, record(shop))
        dismiss.dismiss(shop.context, record(shop))

    shop.during["b"] = overrun
    play(worker, shop.order(), roll_back=True, deadline=1.5)
    assert (shop.report().state, shop.undone) == ("failed", [])
    assert "did not roll back by itself: it had been dismissed" in str(shop.report())
    assert undone(shop, worker) == ["b", "a"]


@pytest.mark.parametrize("point", ["before ticketing", "before closing"])
def test_a_result_outlives_a_process_that_dies_after_the_body(shop, worker, point):
    dying = once_at(point, worker.lose_now)
    shop.during["b"] = lambda task: dying.__enter__()
    last = shop.step("b") if point == "before closing" else shop.step("b") | shop.plain("c")
    play(worker, group(shop.step("a") | shop.ship.s(), last.set(ignore_result=True)))
    dying.__exit__(None, None, None)
    assert sorted(undone(shop, worker)) == ["a", "b"]


def test_a_value_given_to_a_resume_is_the_one_to_undo(shop, worker):
    play(worker, shop.step("a") | broken(shop, "b") | shop.ship.s())
    shop.resume(done={"b": "by hand"})
    worker.drain()
    assert undone(shop, worker) == ["by hand", "a"]


def test_it_rolls_back_by_itself_only_once_every_branch_has_ended(shop, worker):
    slow = shop.step("b").set(countdown=600)
    failwell.start(group(shop.step("a") | shop.ship.s(), slow), roll_back=True)
    worker.drain(60)
    assert (shop.report().state, shop.undone) == ("running", [])
    worker.drain()
    assert (shop.report().state, sorted(shop.undone)) == ("rolled_back", ["a", "b"])


def test_a_step_that_is_running_at_a_cancel_is_undone_too(shop, worker):
    shop.during["b"] = lambda task: failwell.cancel("a", app=shop.app)
    play(worker, shop.order(), roll_back=True)
    assert (shop.undone, shop.endings, "ship" in worker.ran) == (["b", "a"], ["rolled_back"], False)


@pytest.mark.expects_log("passed its deadline", "finished late")
def test_a_step_that_is_running_at_the_deadline_is_waited_for(shop, worker):
    def overrun(task):
        deadlines.end(shop.context, record(shop))
        seen.append(str(shop.report()))

    seen, shop.during["b"] = [], overrun
    play(worker, shop.order(), roll_back=True, deadline=1.5)
    assert "book[b] was running at the deadline" in seen[0]
    assert (shop.report().state, shop.undone) == ("rolled_back", ["b", "a"])


def test_the_deadline_does_not_reach_the_undos(shop, worker):
    step = undoable(shop.plain("a"), undo=shop.unbook.s().set(countdown=7200))
    play(worker, step | shop.ship.s(), roll_back=True, deadline="1h")
    assert (shop.report().state, shop.undone) == ("rolled_back", ["a"])
    assert not deadline_in(record(shop).flags)  # A resume would give it to an undo.


def test_no_forward_message_runs_once_a_roll_back_has_begun(shop, worker, monkeypatch):
    """Not one that a dead-letter queue returns, nor one that the journal has never heard of."""
    sent, queues = [], worker._node._queues
    put = queues.put
    monkeypatch.setattr(queues, "put", lambda one, label: (sent.append(one), put(one, label)))
    shop.book.acks_late, shop.during["b"] = True, throw(Reject(requeue=False))
    play(worker, shop.step("a") | shop.step("b"))
    shop.during["b"] = throw(Reject(requeue=False))
    shop.resume()
    worker.drain()
    forward, run = list(sent), record(shop)
    first = next(one for one in run.attempts.values() if one.id == "b" and one.sender)
    saved = orphans.revive(shop.context, run, first.step_key).delivery.message
    assert undone(shop, worker) == ["a"]
    with shop.app.producer_or_acquire() as producer:
        unheard_of = Ticket(run.head.id, "unrecorded", sender=first.sender)
        republish(shop.app, producer, saved, unheard_of, shop.context.namespace)
    for message in forward:
        message.reject(requeue=True)
    worker.drain()
    assert (worker.ran, shop.report().state) == (["book"] * 3 + ["unbook"], "rolled_back")


@pytest.mark.parametrize("winner", ["resume", "roll_back"])
def test_of_a_resume_and_a_roll_back_at_one_moment_one_wins(shop, worker, monkeypatch, winner):
    play(worker, shop.step("a") | broken(shop, "b"))
    store = shop.context.store
    update = store.update

    def overtaken(*args):
        monkeypatch.undo()
        getattr(shop, winner)()
        return update(*args)

    monkeypatch.setattr(store, "update", overtaken)
    with pytest.raises(FailwellError, match="somebody else"):
        shop.roll_back() if winner == "resume" else shop.resume()
    worker.drain()
    last = ("book", "succeeded") if winner == "resume" else ("unbook", "rolled_back")
    assert (worker.ran[2:], shop.report().state) == ([last[0]], last[1])


@pytest.mark.parametrize("point", ["before undoing", "after an undo"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OperationalError("away")])
def test_a_worker_completes_a_wave_whose_sender_gave_out(shop, worker, point, error):
    play(worker, group(shop.step("a"), shop.step("b")) | shop.ship.s())
    with once_at(point, throw(error)), pytest.raises((KeyboardInterrupt, FailwellError)):
        shop.roll_back()
    Upkeep(shop.context).run(trusted=lambda: True)
    worker.drain()
    assert (shop.report().state, sorted(shop.undone)) == ("rolled_back", ["a", "b"])


def test_a_result_that_was_not_saved_refuses_until_a_person_gives_it():
    shop = build_shop(failwell_max_message_bytes=5000)
    large = undoable(shop.task(lambda _: "x" * 6000).s().set(task_id="b"), undo=shop.unbook)
    with Worker(shop.app) as worker:
        play(worker, shop.step("a") | large | shop.ship.si())
        refused(shop, r"\[b\] gave a result that is over failwell_max_message_bytes")
        assert undone(shop, worker, done={"b": "short"}) == ["short", "a"]


def test_results_that_the_journal_has_dropped_refuse(shop, worker):
    play(worker, shop.order())
    run = record(shop)
    shop.context.store.update(run.head.id, Change(blobs=dict.fromkeys(run.blobs)))
    refused(shop, r"book\[a\] has no saved result")
    refused(shop, r"book\[a\] has no saved undo", done={"a": 1, "b": 2})


def test_a_run_without_saved_arguments_keeps_no_undo_and_no_result(shop, worker):
    step = undoable(shop.echo.s("result-secret").set(task_id="a"), shop.unbook.s(tag="undo-secret"))
    play(worker, step | shop.ship.si(), resumable=False)
    run = record(shop)
    assert "secret" not in str((run.fields, shop.context.store.blobs(run.head.id, [*run.blobs])))
    refused(shop, r"resumable=False.*echo\[a\]")


def test_undos_and_results_are_encrypted():
    shop = build_shop(failwell_encryption_keys=[Fernet.generate_key().decode()])
    step = undoable(shop.task(lambda: "my-result").s().set(task_id="a"), shop.unbook.s(tag="my-"))
    with Worker(shop.app) as worker:
        play(worker, step | shop.ship.si())
        for act in (shop.roll_back, worker.drain):
            run = record(shop)
            blobs = shop.context.store.blobs(run.head.id, [*run.blobs]).values()
            assert [b"x-failwell-fernet" in blob for blob in blobs] == [True] * len(blobs) != []
            act()
    assert shop.undone == ["my-my-result"]


def test_a_rolled_back_run_makes_way_before_a_failed_one():
    shop = build_shop(failwell_keep_unsuccessful=1)
    with Worker(shop.app) as worker:
        failed = shop.ship.delay()
        play(worker, shop.order(), roll_back=True)
        pruner.prune(shop.context, shop.context.store)
        left = failwell.runs(state="unsuccessful", app=shop.app)
        assert [run.id for run in left] == [failwell.report(failed).id]


def test_bad_input_is_refused_at_once(shop):
    private = shop.task(lambda card: None, resumable=False)
    for error, match, call in [
        (TypeError, "needs a signature", lambda: undoable(shop.book, shop.unbook)),
        (TypeError, "undo needs a signature", lambda: undoable(shop.plain("a"), "unbook")),
        (TypeError, "single task", lambda: undoable(shop.plain("a"), group(shop.unbook.s()))),
        (ValueError, "empty workflow", lambda: undoable(chain(), shop.unbook)),
        (ValueError, "no body", lambda: undoable(chord([shop.plain("a")]), shop.unbook)),
        (ValueError, "resumable=False", lambda: undoable(shop.plain("a"), private.s())),
        (TypeError, "True or False", lambda: failwell.start(shop.order(), roll_back="no")),
        (
            ValueError,
            "one of",
            lambda: failwell.start(shop.order(), roll_back=True, resumable=False),
        ),
        (ValueError, "protocol 2", lambda: build_shop(task_protocol=1).step("a")),
        (TypeError, "done must", lambda: shop.roll_back(done=["a"])),
    ]:
        with pytest.raises(error, match=match):
            call()


def test_undoable_leaves_the_original_alone(shop):
    workflow = chord([shop.plain("a")], shop.plain("b") | shop.plain("c"))
    undoable(workflow, shop.unbook)
    assert "failwell_undo" not in str(shop.app.backend.encode(dict(workflow)))
