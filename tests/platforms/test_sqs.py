"""What is SQS's own: redeliveries, FIFO's ids, delays, the size limit, and no broadcast.

The app has ``predefined_queues``, so it can neither make nor list a queue.
"""

import base64
import json

import boto3
import pytest
from botocore.exceptions import ClientError, ParamValidationError
from kombu.exceptions import OperationalError

import failwell
from apps.front_ends import Desk
from apps.front_ends.pressing import confirm, read
from failwell.adapters.outages import is_outage
from failwell.context import AppContext
from failwell.engine.stalls import queues
from failwell.errors import FailwellError
from failwell.retention.tombstones import redelivery_window
from lab.versions import needs_celery
from support import wait_for

pytestmark = [pytest.mark.worker, pytest.mark.expects_log("This broker has no broadcast")]

IMPORTS = {"imports": ["apps.redelivered"]}
LIMIT = 4096
#: With a dead-letter queue, a rejected message is delivered again.
GUARDED = {"VisibilityTimeout": "1", "RedrivePolicy": "dead"}
QUEUES = {
    "dead": {},
    "celery": {},
    "doomed": {"VisibilityTimeout": "3"},
    "gevent": {},
    "guarded": GUARDED,
    "impatient": {"VisibilityTimeout": "1"},
    "orders.fifo": {"FifoQueue": "true"},
    "patient": {"RedrivePolicy": "dead"},
    "small": {"MaximumMessageSize": str(LIMIT)},
    "solo": {},
    "unread": {},
    "upgraded": GUARDED,
}


@pytest.fixture(scope="module")
def sqs(moto):
    return boto3.client("sqs", "us-east-1", endpoint_url=moto.environment["AWS_ENDPOINT_URL"])


@pytest.fixture(scope="module")
def urls(sqs):
    made = {}
    for name, attributes in QUEUES.items():
        own = {"VisibilityTimeout": "60"} | attributes
        if "RedrivePolicy" in own:
            dead = sqs.get_queue_attributes(QueueUrl=made["dead"], AttributeNames=["QueueArn"])
            policy = {"deadLetterTargetArn": dead["Attributes"]["QueueArn"], "maxReceiveCount": 99}
            own["RedrivePolicy"] = json.dumps(policy)
        made[name] = sqs.create_queue(QueueName=name, Attributes=own)["QueueUrl"]
    return made


@pytest.fixture(scope="module")
def idle(servers, moto, urls):
    options = moto.options(
        queue_name_prefix="", predefined_queues={name: {"url": urls[name]} for name in urls}
    )
    with Desk(moto.url, servers("redis")[1], broker_transport_options=options) as desk:
        desk.patience = 45
        yield desk


@pytest.fixture(scope="module")
def lab(idle):
    settings = IMPORTS | {"worker_prefetch_multiplier": 4}
    if hasattr(idle.app.connection().default_channel, "get_message_attributes"):
        fetch = {"MessageSystemAttributeNames": ["MessageGroupId"], "MessageAttributeNames": ["t"]}
        options = idle.settings["broker_transport_options"] | {"fetch_message_attributes": fetch}
        settings["broker_transport_options"] = options
    idle.main = worker_on(idle, "celery,guarded,impatient,orders.fifo,patient,small", settings)
    return idle


def worker_on(lab, names, settings=IMPORTS, **options):
    return super(Desk, lab).worker(settings=settings, args=["-Q", names], **options)


def count(sqs, url, *kinds):
    names = [f"ApproximateNumberOfMessages{kind}" for kind in kinds]
    found = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=names)["Attributes"]
    return sum(map(int, found.values()))


# Redeliveries


def test_each_message_runs_once_however_often_it_is_delivered(lab):
    """Each waits in the worker for longer than its queue hides it. Two share their task's id."""
    case, plain = lab.case(), lab.new_app(install=False)
    options = {"queue": "impatient", "countdown": 4}
    case.step("ticketed").apply_async(**options)
    for name in ("first", "second"):
        plain.signature(dict(case.step(name))).apply_async(task_id=case.id("same"), **options)

    def all_are_settled():
        lines = [line for line in lab.main.log().splitlines() if f"[{case.name}-" in line]
        ended = sum("succeeded in" in line or "is dropped" in line for line in lines)
        return 3 < sum(line.endswith("received") for line in lines) == ended

    wait_for(all_are_settled, what="each delivery to be run or dropped")
    assert case.names("start") == ["first", "second", "ticketed"]


def test_a_killed_workers_late_steps_run_again(idle):
    """One has a ticket, and the other's sender has no failwell."""
    cases = {idle.case(): idle.app, idle.case(): idle.new_app(install=False)}
    for case, sender in cases.items():
        late = sender.signature(dict(case.step("X", task="late", gate="go")))
        late.apply_async(queue="doomed", link=case.step("b").set(queue="doomed"))
    with worker_on(idle, "doomed", pool="threads"):
        for case in cases:
            case.wait_started("X")
    for case in cases:
        case.open()
    with worker_on(idle, "doomed", pool="solo"):
        for case in cases:
            run = idle.ended(case.id("X"))
            assert (run.state, case.names("start")) == ("succeeded", ["X", "X", "b"])


@pytest.mark.parametrize("pool", ["solo", "gevent"])
def test_a_requeued_loop_goes_on_from_its_checkpoint(idle, pool):
    """gevent has no event loop, so kombu receives by other code."""
    case = idle.case()
    with worker_on(idle, pool, pool=pool):
        result = case.step("X", task="requeues_midway").apply_async(queue=pool)
        assert idle.ended(result).state == "succeeded"
    assert case.names("item") == ["a", "b", "c"]


def test_a_step_whose_process_died_goes_on_when_its_message_comes_back(lab, sqs, urls):
    case = lab.case()
    result = (case.step("X", task="dies_once").set(queue="patient") | case.step("b")).delay()
    assert case.states(lab.ended(result)) == {"X": "lost", "b": "skipped"}
    [receipt] = case.events("receipt")
    sqs.change_message_visibility(
        QueueUrl=urls["patient"], ReceiptHandle=receipt["handle"], VisibilityTimeout=0
    )
    run = lab.seen(result, lambda run: run.state == "succeeded")
    assert (case.states(run), case.names("start")) == ({"X": "succeeded", "b": "succeeded"}, ["b"])


def test_an_unknown_task_fails_once_and_goes_on_at_a_worker_that_knows_it(lab):
    case = lab.case()
    unknown = case.step("X", task="newer").set(queue="upgraded")
    result = (unknown | case.step("b")).on_error(case.errback()).delay()
    with worker_on(lab, "upgraded", pool="solo") as older:
        wait_for(lambda: older.log().count("Received unregistered task") >= 3)
    assert (lab.ended(result).state, len(case.events("errback"))) == ("failed", 1)
    with worker_on(lab, "upgraded", IMPORTS | {"lab_newer": True}, pool="solo"):
        lab.seen(result, lambda run: run.state == "succeeded")
    assert case.names("start") == ["b"]


def test_a_rejected_message_that_comes_back_leaves_a_resumed_result_alone(lab, sqs, urls):
    case = lab.case()
    result = case.step("X", task="unknown").apply_async(queue="guarded")
    assert lab.ended(result).state == "failed"
    lab.resume(result, done={result.id: "by hand"})
    wait_for(lambda: not count(sqs, urls["guarded"], "", "NotVisible"), what="the message to go")
    assert lab.new_app().AsyncResult(result.id).get(timeout=10) == "by hand"


# Resuming


def test_a_resume_keeps_the_group_and_is_not_taken_for_a_duplicate(lab):
    needs_celery((5, 6), "a way to fetch a message's attributes")
    case, own = lab.case(), {"t": {"DataType": "String", "StringValue": "acme"}}
    fifo = {"queue": "orders.fifo", "MessageGroupId": "acme"}
    # As if the step before it had sent it once already, before it was given up.
    case.step("earlier").apply_async(MessageDeduplicationId="b", **fifo)
    first = case.step("X", task="show_receipt").set(MessageDeduplicationId="X", **fifo)
    second = case.step("b").set(MessageDeduplicationId="b", **fifo)
    result = (first.set(message_attributes=own) | second).delay()
    assert lab.ended(result).state == "failed"
    case.mend()
    assert lab.resume(result).get(timeout=20) == "b(X)"
    seen = [(one["system"]["MessageGroupId"], one["own"]) for one in case.events("receipt")]
    assert seen == [("acme", own)] * 2


def test_a_resume_repeats_a_delay_only_if_it_had_not_passed(lab, sqs, urls):
    case = lab.case()
    first = case.step("X", task="show_receipt").set(DelaySeconds=1)
    result = (first | case.step("b").set(queue="unread", DelaySeconds=600)).delay()
    assert lab.ended(result).state == "failed"
    case.mend()
    lab.resume(result)
    lab.seen(result, lambda run: case.states(run)["X"] == "succeeded")
    assert [one["delay"] for one in case.events("receipt")] == [1, None]
    assert lab.cancel(result)
    assert lab.ended(result).state == "cancelled"
    before = count(sqs, urls["unread"], "Delayed")
    lab.resume(result)
    # A worker may take a slow resume over, and send a copy that the journal would refuse.
    assert count(sqs, urls["unread"], "Delayed") > before > 0
    assert count(sqs, urls["unread"], "") == 0


# The size limit


@pytest.mark.expects_log("fits the broker's size limit only without")
def test_a_message_that_plain_celery_can_send_is_sent(lab, sqs, urls):
    case, plain = lab.case(), lab.new_app(install=False)

    def padded(app, size, queue="small"):
        return app.signature(dict(case.step("X", pad="." * size))).set(queue=queue, kwargsrepr="")

    padded(plain, 0, "dead").delay()
    [sample] = sqs.receive_message(QueueUrl=urls["dead"])["Messages"]
    # The arguments are in base64, in a message that is in base64.
    room = (LIMIT * 3 // 4 - len(base64.b64decode(sample["Body"]))) * 3 // 4 - 12
    assert padded(lab.app, room).delay().get(timeout=20) == "X()"
    with pytest.raises(ClientError, match="must be shorter"):
        padded(plain, room + 24).delay()
    assert case.names("start") == ["X"]


def test_a_successor_past_the_limit_fails_its_sender_at_once(lab):
    case = lab.case()
    result = (case.step("a") | case.step("b", pad="." * LIMIT).set(queue="small")).delay()
    run = lab.ended(result)
    assert (run.state, "must be shorter" in run.cause.error.message) == ("failed", True)


@pytest.mark.parametrize(
    ("status", "code", "passes"),
    [
        (503, "ServiceUnavailable", True),
        (400, "RequestThrottled", True),
        (403, "AccessDenied", False),
    ],
)
def test_which_refusals_are_waited_out(status, code, passes):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    assert is_outage(ClientError(response, "SendMessage")) == passes


def test_an_option_of_the_wrong_type_is_no_outage(idle):
    with pytest.raises((OperationalError, ParamValidationError)) as caught:
        idle.case().step("a").apply_async(queue="orders.fifo", MessageGroupId=7, retry=False)
    assert not is_outage(caught.value)


# Stalls


class TestStalls:
    """With no worker, so whoever asks for a report looks at the queue."""

    @pytest.fixture
    def lab(self, servers, moto, monkeypatch):
        monkeypatch.setattr(queues, "LAG", 1000)
        options = {"broker_transport_options": moto.options(), "failwell_stalled_after": "1s"}
        with Desk(moto.url, servers("redis")[1], failwell_lease="1s", **options) as lab:
            lab.channel = lab.enter_context(lab.app.connection()).default_channel
            yield lab

    def test_a_step_stalls_only_once_nothing_is_hidden_in_its_queue(self, lab, sqs):
        case = lab.case()
        waiting, taken, delayed, purged = (
            failwell.start(case.step(name).set(queue=name, DelaySeconds=delay), app=lab.app)
            for name, delay in {"waiting": 0, "taken": 0, "delayed": 600, "purged": 0}.items()
        )
        assert sqs.receive_message(QueueUrl=lab.channel._new_queue("taken"))["Messages"]
        lab.channel.queue_purge("purged")

        def stalls():
            runs = map(lab.report, (waiting, taken, delayed, purged))
            return [run.stalled and run.stalled.reason for run in runs]

        wait_for(lambda: stalls()[-1])
        assert stalls() == ["no_consumer", None, None, "message_gone"]
        # No worker can be asked whether it took the message.
        with pytest.raises(failwell.CannotResume, match="may have run"):
            lab.resume(purged)
        lab.resume(purged, rerun_lost=True)
        assert count(sqs, lab.channel._new_queue("purged"), "") == 1

    def test_one_count_of_nought_is_no_proof_and_makes_no_queue(self, lab, sqs):
        def look():
            with queues.Lookout(AppContext.of(lab.app)) as lookout:
                return lookout.log("missing", max_age=1)

        first = look()
        assert not first.has_left(0, first.looked)
        log = wait_for(lambda: (log := look()).has_left(0, log.looked) and log)
        assert log.looked - first.looked >= queues.LAG
        assert not log.has_left(log.looked - queues.LAG, log.looked)
        prefix = lab.channel.queue_name_prefix
        assert not sqs.list_queues(QueueNamePrefix=prefix).get("QueueUrls")

    def test_doctor_names_a_queue_that_nobody_consumes(self, lab):
        lab.case().step("a").delay()
        assert "'celery' holds 1 message" in lab.type("doctor", code=1).stdout


def test_a_pruned_step_is_remembered_for_longer_than_sqs_can_hide_its_message(idle):
    assert redelivery_window(AppContext.of(idle.app)) > 12 * 3_600_000


# No broadcast


def test_terminate_is_refused_in_so_many_words_and_cancel_works(lab):
    case, why = lab.case(), "cannot be killed, since this broker has no broadcast"
    result = (case.step("a", gate="go") | case.step("b")).delay()
    run = lab.seen(result, lambda run: case.states(run)["a"] == "running")
    with pytest.raises(FailwellError, match=why):
        failwell.cancel(result, terminate=True, app=lab.app)
    for more in ((), ("--dry-run",)):
        said = lab.type("cancel", run.id, "--terminate", *more, code=1).stderr
        assert why in " ".join(said.split())
    client, dialog = lab.client(), f"/runs/{run.id}/cancel"
    assert why in read(asked := client.get(dialog))
    assert 'name="terminate"' not in asked.text
    assert "Nothing was cancelled" in read(confirm(client, dialog, terminate="on"), 422)
    assert lab.report(result).history == run.history
    assert lab.cancel(result)
    case.open()
    assert (lab.ended(result).state, case.names("start")) == ("cancelled", ["a"])
    assert "revoke, inspect and ping reach no worker" in lab.main.log()
