"""What ``resumable=False`` and a masked ``argsrepr`` keep out of the journal and its reports."""

import base64
import json
from contextlib import suppress

import pytest
from celery import chord, group, signals

import failwell
from lab import Lab, private
from support import Proxy, Worker, wait_for

pytestmark = pytest.mark.worker

CARD = "4111-2222-3333"


class PrivateLab(Lab):
    def new_app(self, *args, **settings):
        app = super().new_app(*args, **settings)
        private.add_tasks(app, self.diary)
        return app

    def worker(self, settings=None, **options):
        return self.enter_context(Worker("lab.private", env=self.environment(settings), **options))

    def spooled(self):
        """All that waits on disk for the journal, decoded."""
        found = []
        for path in self.folder.glob("failwell-*/*.json"):
            with suppress(FileNotFoundError):
                for _, write in json.loads(path.read_bytes()):
                    found += [write, *map(base64.b64decode, write["blobs"].values())]
        return repr(found)

    def kept(self, reference):
        """All that the journal holds of a run, decoded."""
        store, run = self.app.failwell_context.store, self.report(reference).id
        record = store.load(run)
        blobs = store.blobs(run, list(record.blobs)).values()
        handlers = [base64.b64decode(one["signature"]) for one in record.each("h:").values()]
        return repr([record, *blobs, *handlers])


@pytest.fixture(scope="module")
def lab(servers):
    """SQL results, so that a polling task carries each chord's body too."""
    with PrivateLab(*servers("sqlite"), accept_content=["json", "pickle"]) as lab:
        lab.main = lab.worker()
        yield lab


def failing(case, **more):
    return case.step("a", "exception", **more)


ROADS = {
    "its own": lambda case, charge: charge.s(CARD, fail=True),
    "its own, with a repr": lambda case, charge: charge.s(card=CARD, fail=True).set(
        kwargsrepr=CARD, shadow=CARD
    ),
    "deep": lambda case, charge: charge.s(json.loads("[" * 12 + f'"{CARD}"' + "]" * 12), fail=True),
    "later step": lambda case, charge: failing(case) | charge.si(CARD).set(argsrepr=CARD),
    "callback": lambda case, charge: failing(case).set(link=charge.si(CARD)),
    "errback": lambda case, charge: failing(case).on_error(charge.si(CARD)),
    "later errback": lambda case, charge: failing(case) | case.step("b").on_error(charge.si(CARD)),
    "chord body": lambda case, charge: chord([failing(case)], charge.si(CARD)),
    "body's errback": lambda case, charge: chord(
        [failing(case)], case.step("b").on_error(charge.si(CARD))
    ),
    "pickled": lambda case, charge: (
        failing(case).set(serializer="pickle") | group(charge.si(CARD), charge.si(CARD))
    ),
    "argument": lambda case, charge: failing(case, then={"next": [charge.s(CARD)]}),
    "group's own": lambda case, charge: failing(case).set(
        link=group([charge.s(), charge.s()]).clone(args=(CARD,))
    ),
    "replacement": lambda case, charge: case.task("replace", name="r", by=charge.s(CARD, fail=1)),
    "map": lambda case, charge: case.app.tasks["lab.charge_each"].map([[CARD]]),
    "starmap": lambda case, charge: failing(case) | charge.starmap([(CARD,)]),
    "chunks": lambda case, charge: charge.chunks([(CARD,), (CARD,)], 1).group(),
    "loop": lambda case, charge: case.app.signature("lab.charge_each", [[CARD, CARD + "-4"]]),
}


@pytest.mark.expects_log("no errback ran", r"charge_each.* item")
@pytest.mark.parametrize("road", ROADS)
def test_no_argument_of_an_unresumable_task_is_kept(lab, road):
    result = ROADS[road](lab.case(), lab.app.tasks["lab.charge"]).delay()
    assert lab.ended(result).steps
    assert CARD not in lab.kept(result)


def test_nor_by_a_worker_that_has_not_imported_the_task(lab):
    sender = lab.new_app()

    @sender.task(name="elsewhere.ship", resumable=False, shared=False)
    def ship(address):
        return address

    result = (sender.tasks["lab.div"].s(1, 0) | ship.si(CARD)).delay()
    assert lab.ended(result.id).state == "failed"
    assert CARD not in lab.kept(result.id)


def test_the_tasks_get_their_arguments_all_the_same(lab):
    case = lab.case()
    body = case.task("charge", card=CARD, fail=True).on_error(case.task("refund", card=CARD))
    result = chord(case.steps("a"), body).delay()
    error = lab.ended(result).cause.error
    assert (error.type, error.message[:8]) == ("Boom", "declined")
    assert [case.wait(event)[0]["card"] for event in ("charge", "refund")] == [CARD, CARD]
    with pytest.raises(private.Boom, match=CARD):
        result.get(timeout=30)


def test_a_handler_with_such_arguments_is_refused(lab):
    tasks = lab.app.tasks
    with pytest.raises(ValueError, match="resumable=False"):
        failwell.on_end(tasks["lab.add"].s(1, 2), tasks["lab.charge"].s(CARD))


@pytest.mark.expects_log("Could not send an on_end handler")
def test_a_handler_from_a_sender_that_does_not_know_its_task_is_not_run(lab):
    case, stranger = lab.case(), Lab.new_app(lab)
    handler = stranger.signature("lab.charge", (CARD,), {"case": case.name})
    result = failwell.on_end(stranger.tasks["lab.add"].s(1, 2), handler).delay()
    lab.ended(result.id)
    assert CARD not in lab.kept(result.id)
    wait_for(lambda: "arguments_were_not_saved" in lab.main.log(), what="the handler's refusal")
    assert case.events("charge") == []


@pytest.mark.expects_log("is lost")
def test_nothing_is_called_with_wrong_arguments_after_a_lost_step(servers):
    with PrivateLab(*servers("redis")) as lab:
        ended, allowed = lab.case(), lab.case()
        first = ended.task("die").on_error(ended.task("refund", card=CARD))
        first.link_error(ended.task("witness"))
        second = failwell.allow_failure(allowed.task("die")) | allowed.task("loose", card=CARD)
        results = []
        for queue, workflow in (("a", first), ("b", second)):
            lab.worker(concurrency=1, args=["-Q", queue])
            (workflow.tasks[0] if queue == "b" else workflow).set(queue=queue)
            results.append(workflow.delay())
        lab.worker(concurrency=1)
        runs = [lab.ended(result) for result in results]
        assert CARD not in "".join(map(lab.kept, results))
        assert ended.wait("witness")[0]["kwargs"] == {"case": ended.name}
        assert ended.events("refund") == lab.diary.read("loose", "charge") == []
        assert [step.state for step in runs[1].steps] == ["lost", "failed"]
        assert "resumable=False" in runs[1].steps[1].error.message


@pytest.mark.expects_log("is unreachable", "is away")
def test_an_ending_that_is_put_off_leaves_the_arguments_off_the_disk(servers, redis_server):
    journal, (broker, results) = redis_server.fresh(), servers("redis")
    with Proxy(redis_server) as proxy, PrivateLab(broker, results, failwell_backend=journal) as lab:
        through = {"failwell_backend": journal, "result_backend": results}
        through = {name: proxy.through(url) for name, url in through.items()}
        at_once = {"result_backend_transport_options": {"retry_policy": {"max_retries": 0}}}
        lab.worker(through | at_once, pool="solo")
        case = lab.case()
        charge = case.task("charge", card=CARD, fail=True, gate="go")
        result = charge.on_error(case.task("witness")).delay()
        case.wait("charge")
        proxy.cut()
        case.open()
        wait_for(lambda: "unsettled" in lab.spooled(), what="the ending to be put off")
        assert CARD not in lab.spooled()
        proxy.heal()
        with pytest.raises(private.Boom) as caught:
            result.get(timeout=60)
        assert (caught.value.args, len(case.wait("witness"))) == ((), 1)
        lab.ended(result)
        assert CARD not in lab.kept(result)


@pytest.mark.parametrize(
    "how", ["receiver", "far in", "emptied", "removed", "task class", "without failwell"]
)
def test_a_masked_repr_holds_through_a_retry_and_a_resume(lab, how):
    case, note = lab.case(), "n" * 300 if how == "far in" else "note"

    def mask(headers, **_):
        headers["argsrepr"] = "" if how == "emptied" else repr((note, "****"))
        if how == "removed":
            del headers["argsrepr"]

    if how == "task class":
        result = lab.app.tasks["lab.masking_pay"].delay(note, 0, case=case.name, pan=CARD)
    else:
        pay = lab.new_app(install=how != "without failwell").tasks["lab.pay"]
        signals.before_task_publish.connect(mask)
        try:
            result = pay.delay(note, CARD, case=case.name)
        finally:
            signals.before_task_publish.disconnect(mask)
    lab.ended(result.id)
    lab.resume(result.id)
    run = lab.seen(result.id, lambda run: run.resumes and run.state == "failed")
    assert len(case.events("pay")) == 4
    assert "declined" in run.cause.error.message
    assert CARD not in repr(lab.app.failwell_context.store.load(run.id))
