"""Which two messages are one step, and which are two."""

import signal
from unittest import mock

import pytest
from celery import chord

import failwell
from lab import Lab
from support import wait_for

pytestmark = pytest.mark.worker


@pytest.mark.parametrize("backend", ["redis", "sqlite"])
def test_what_a_process_without_failwell_sends_again_runs_again(servers, backend):
    with Lab(*servers(backend)) as lab:
        lab.worker(pool="threads")
        case = lab.case()
        case.app = lab.new_app(install=False)
        frozen = chord([case.step("s") | case.step("t"), case.step("u")], case.step("b"))
        result = frozen.freeze()
        for count in (1, 2, 3):
            frozen.apply_async()
            wait_for(lambda count=count: case.names("done").count("b") == count, what="the body")
            assert lab.ended(case.id("b")).state == "succeeded"
            if backend == "sqlite":  # Or the next poll would join on these results.
                for step in "stub":
                    case.result(step).forget()
            elif count < 3:  # Celery 5.7 itself remembers for a while that the chord is done.
                case.app.backend.client.delete(
                    *case.app.backend.client.keys("celery-taskset-*"), ""
                )
        assert result.id == case.id("b")

        twice = lab.case()
        twice.app = case.app
        for _ in range(2):
            twice.step("a").apply_async(countdown=1, parent_id="a task of a plain worker")
        twice.wait("done", 2)


class TestATopicExchange:
    @pytest.fixture
    def lab(self, request, servers):
        with Lab(*servers(getattr(request, "param", "rabbitmq+redis")), lab_topic=True) as lab:
            with lab.app.connection() as connection:
                for queue in lab.app.amqp.queues.values():
                    queue(connection.default_channel).declare()
            yield lab

    @staticmethod
    def send(lab, workflow, key, again=False):
        """``again`` publishes the same bytes once more, as a publisher's retry can."""
        news = lab.app.amqp.queues["left"].exchange
        route = {"exchange": news, "routing_key": key, "declare": [news]}
        with lab.app.producer_or_acquire() as producer:
            with mock.patch.object(producer, "publish", wraps=producer.publish) as publish:
                workflow.apply_async(**route, exchange_type="topic", producer=producer)
            if again:
                producer.publish(*publish.call_args.args, **publish.call_args.kwargs)

    @pytest.mark.parametrize("lab", ["rabbitmq+redis", "redis"], indirect=True)
    def test_each_queues_copy_runs_once(self, lab):
        one, both = lab.case(), lab.case()
        for case, key in ((one, "news.left"), (both, "news.both")):
            self.send(lab, case.step("a"), key, again=True)
        worker = lab.worker(pool="solo")
        wait_for(lambda: worker.log().count("is dropped") == 3, what="the duplicates")
        both.wait("done", 2)
        assert (one.names("start"), both.names("start")) == (["a"], ["a", "a"])

    @pytest.mark.parametrize("lab", ["redis"], indirect=True)
    def test_no_copy_of_a_run_that_is_not_resumable_shows_its_arguments(self, lab):
        news, case = lab.app.amqp.queues["left"].exchange, lab.case()
        route = {"exchange": news, "routing_key": "news.both", "declare": [news]}
        failwell.start(case.step("a").set(**route, exchange_type="topic"), resumable=False)
        lab.worker(pool="solo")
        case.wait("done", 2)
        assert [run.steps[0].arguments for run in failwell.runs(app=lab.app)] == ["***"] * 2

    def test_a_chain_that_is_in_one_queue_twice_runs_once(self, lab):
        case = lab.case()
        first = case.step("a").set(chain=[case.step("b").set(queue="celery")])
        self.send(lab, first, "news.left", again=True)
        worker = lab.worker(pool="solo")
        wait_for(lambda: "is dropped" in worker.log(), what="the duplicate")
        assert (lab.ended(case.id("b")).state, case.names("start")) == ("succeeded", ["a", "b"])

    @pytest.mark.parametrize("task", ["step", "late"])
    def test_a_copy_that_comes_back_after_a_warm_restart_runs(self, lab, task):
        lab.worker(pool="solo", args=["-Q", "left"])
        busy, case = lab.case(), lab.case()
        prefetching = {"concurrency": 1, "settings": {"worker_prefetch_multiplier": 4}}
        right = lab.worker(args=["-Q", "right"], **prefetching)
        self.send(lab, busy.step("busy", gate="go"), "only.both")
        busy.wait_started("busy")
        self.send(lab, case.step("a", task=task, gate="go"), "news.both")
        case.wait_started("a")
        wait_for(lambda: f"{case.id('a')}] received" in right.log())
        right.signal(signal.SIGTERM)
        wait_for(lambda: "Warm shutdown" in right.log())
        busy.open()
        wait_for(lambda: not right.alive())
        assert case.names("start") == ["a"]
        lab.worker(pool="solo", args=["-Q", "right"])
        case.wait("start", 2)
        case.open()
        assert [call["status"] for call in case.wait("after_return", 2)] == ["SUCCESS"] * 2
