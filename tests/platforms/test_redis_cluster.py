"""Real workers whose journal is on a Redis Cluster of three shards."""

import signal

import pytest
from celery import chord

from lab import Lab
from lab.platforms import MatrixTests
from support import RedisCluster, wait_for
from support.clusters import login


@pytest.fixture(scope="module")
def lab(servers, cluster_server):
    with Lab(*servers("redis"), failwell_backend=cluster_server.url) as lab:
        yield lab


class TestMatrix(MatrixTests):
    pass


class Flow:
    """A healthy workflow, judged by what its tasks wrote down."""

    def __init__(self, lab, gate=None, queue="celery"):
        self.lab, self.case = lab, (case := lab.case())
        first = case.step("a", gate=gate).set(queue=queue)
        workflow = first | chord(case.steps("bc"), case.step("d"))
        self.result = workflow.on_error(case.errback()).delay()
        case.wait_started("a")

    def finish(self):
        self.case.open()
        assert self.result.get(timeout=60) == "d([b(a()), c(a())])"
        return self

    def check(self):
        assert self.lab.ended(self.result).state == "succeeded"
        assert (self.case.names("start"), self.case.events("errback")) == ([*"abcd"], [])


@pytest.mark.worker
@pytest.mark.expects_log(r"is lost: \S+ died")
def test_broker_results_and_journal_in_one_slot(cluster_server):
    """The scripts and transactions that also touch Celery's keys are held to a cluster's rules."""
    url, options = cluster_server.primary("all").url, {"global_keyprefix": "{all}:"}
    settings = {f"{owner}_transport_options": options for owner in ("broker", "result_backend")}
    with Lab(url, url, **settings) as lab:
        with lab.worker(pool="solo", args=["-Q", "celery,doomed"]):
            Flow(lab).finish().check()
            later = lab.case().step("later").apply_async(countdown=3)
            lab.seen(later)
            dying = Flow(lab, "go", "doomed")
        worker = lab.worker(pool="solo", args=["-Q", "celery"])
        assert lab.ended(dying.result).cause.state == "lost"
        assert later.get(timeout=60) == "later()"
        wait_for(lambda: "messages of a dead worker back" in worker.log())


def have_moved(cluster, count):
    """So many workers are subscribed at the primary, and registered since the last of them came."""
    node, prefix = cluster.primary("lab"), "failwell:{lab}:present:"
    channels = cluster.ask(node, "PUBSUB CHANNELS", f"{prefix}*")
    epoch, *own = cluster.ask(node, "MGET", f"{prefix}epoch", *channels)
    return len(own) == count and all(one and one.endswith(f" {epoch}") for one in own)


@pytest.mark.worker
@pytest.mark.timeout(300)
@pytest.mark.expects_log("is unreachable", "The journal missed the end of", r"is lost: \S+ died")
def test_a_failover_to_a_stale_replica_and_a_moving_slot_harm_no_healthy_run(servers):
    with RedisCluster() as cluster:
        primary = cluster.primary("lab")
        replica = cluster.add_replica(primary)
        # The URL names the very node that dies.
        settings = {"failwell_backend": login(primary.url, "least"), "failwell_lease": "4s"}
        with Lab(*servers("redis"), **settings) as lab:
            lab.worker(concurrency=4, args=["-Q", "celery"])
            frozen, doomed = (lab.worker(pool="solo", args=["-Q", q]) for q in ("frozen", "doomed"))
            asleep, dying = Flow(lab, "go", "frozen"), Flow(lab, "go", "doomed")
            close_lost, across = Flow(lab, "go"), Flow(lab, "go")
            for flow in (asleep, dying, close_lost, across):
                lab.seen(flow.result, lambda run: run.steps[0].state == "running")
            cluster.catch_up(primary, replica)
            cluster.stop_replicating(primary, replica)
            close_lost.finish().check()
            all_lost, claim_lost = Flow(lab).finish(), Flow(lab, "go")
            all_lost.check()
            assert cluster.ask(replica, "DBSIZE") < cluster.ask(primary, "DBSIZE")

            frozen.signal(signal.SIGSTOP, group=True)
            primary.kill()
            meanwhile = Flow(lab).finish()
            cluster.crash(primary, replica)
            wait_for(lambda: have_moved(cluster, 2), what="the workers to follow")
            doomed.kill()
            # By then the rescuer has also looked at the worker that went silent earlier.
            assert lab.ended(dying.result).cause.state == "lost"
            frozen.signal(signal.SIGCONT, group=True)
            flows = [close_lost, meanwhile, *(one.finish() for one in (asleep, across, claim_lost))]

            held = Flow(lab, "go")
            source, target = cluster.begin_move("lab")
            assert cluster.move_keys("lab", source, target, 5)
            flows.append(Flow(lab).finish())
            cluster.finish_move("lab", source, target)
            wait_for(lambda: have_moved(cluster, 2), what="the workers to follow")
            flows += [held.finish(), Flow(lab).finish()]

            for flow in flows:
                flow.check()
            assert (all_lost.case.names("start"), all_lost.case.events("errback")) == (
                [*"abcd"],
                [],
            )
            assert (dying.case.names("start"), len(dying.case.events("errback"))) == (["a"], 1)
