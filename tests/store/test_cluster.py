"""The journal on Redis Cluster, while its slot moves and its primary fails."""

import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import redis

from failwell.errors import JournalUnavailable
from failwell.store.locate import missing_rights, presence
from support import Proxy, RedisCluster, wait_for
from support.clusters import LEAST, login, user
from support.journals import Place, claim, close, end, location_of


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def place(request, stack):
    return stack.enter_context(Place(request, "cluster"))


def opened(stack, location, namespace, timeout=30):
    store = location.open(namespace, timeout)
    stack.callback(store.disconnect)
    return store


def present(stack, url, namespace, *names):
    """Each as in a process of its own."""
    found = [presence(location_of(url), None, namespace, name) for name in names]
    for one in found:
        stack.callback(one.close)
    for one in found * 2:
        one.keep()
    return found


def once_it_answers(call):
    def answer():
        with suppress(JournalUnavailable):
            return [call()]

    return wait_for(answer, what="the journal")[0]


def keys_on(cluster, pattern):
    return {node: keys for node in cluster.nodes if (keys := cluster.ask(node, "KEYS", pattern))}


def test_each_namespace_has_one_slot_whichever_node_is_named(stack, cluster_server):
    names = ["own-a", "own-b", "own-c", "own-d", "}own", "own{", "own:{}"]
    for name in names:
        for number, node in enumerate(cluster_server.nodes):
            store = opened(stack, location_of(node.url), name)
            store.claim(claim(f"{{run}}{number}"))
        assert store.count(["all"]) == [[3]]
    assert len(keys_on(cluster_server, "failwell:{own-?}:*")) == 3
    assert [*keys_on(cluster_server, "failwell:{own-a}:*")] == [cluster_server.primary("own-a")]
    assert set(names) <= set(store.namespaces())


def test_a_key_prefix_with_a_hash_tag_keeps_its_keys(stack, cluster_server):
    """It is how Celery itself is made to work on a cluster."""
    for node in cluster_server.nodes:
        location = location_of(node.url)
        location.options["global_keyprefix"] = "{celery}:"
        store, key = opened(stack, location, "shop"), b"{celery}:%d" % node.port
        store.claim(claim(str(node.port)))
        assert store.close_with_result(close(str(node.port)), (key, b"done", 0)) is False
    [keys] = keys_on(cluster_server, "{celery}:failwell:shop:run:*").values()
    assert len(keys) == 3


def test_a_single_redis_is_not_taken_for_a_cluster_for_its_braces(stack, redis_server):
    url = redis_server.fresh()
    store = opened(stack, location_of(url), "{shop}")
    store.claim(claim())
    assert store.close_with_result(close(), (b"celery-task-meta-a", b"done", 0)) is False
    with redis.Redis.from_url(url) as client:
        assert client.exists("failwell:{shop}:run:run")


def test_a_result_in_another_slot_is_left_to_celery(place):
    place.store.claim(claim())
    assert place.open().close_with_result(close(), (b"celery-task-meta-a", b"done", 0)) is None
    assert place.store.load("run").open


def test_no_keys_are_chosen_while_the_server_is_away(stack, cluster_server):
    proxy = stack.enter_context(Proxy(cluster_server.nodes[0]))
    proxy.cut()
    store = opened(stack, location_of(proxy.url), "late")
    with pytest.raises(JournalUnavailable):
        store.claim(claim())
    proxy.heal()
    store.claim(claim())
    assert keys_on(cluster_server, "failwell:{late}:run:run")


def test_a_database_other_than_0_is_refused_by_name(stack, cluster_server):
    store = opened(stack, location_of(cluster_server.nodes[0].url[:-1] + "1"), "shop")
    with pytest.raises(JournalUnavailable, match="SELECT is not allowed in cluster mode"):
        store.now()


def test_a_user_who_may_not_list_the_nodes_is_told(stack, cluster_server):
    for node in cluster_server.nodes:
        cluster_server.ask(node, "ACL SETUSER", *user("blind", *LEAST))
    assert missing_rights(location_of(cluster_server.url), "blind", 30) == []
    for node in cluster_server.nodes:
        location = location_of(login(node.url, "blind"))
        assert opened(stack, location, "blind").claim(claim(str(node.port))).granted
        [(loss, fix)] = missing_rights(location, "blind", 30)
        assert ("failover" in loss, fix) == (True, "Grant its user +cluster|slots")


def test_no_script_begins_while_the_slot_moves(stack, cluster_server, place):
    """Packing deletes a run's key and writes it anew, and a node would stop it in between."""
    end(place.store, "run")
    calls = opened(stack, place.location, place.namespace, 0.3)._calls
    before = place.contents()
    nodes = cluster_server.begin_move(place.namespace)
    try:
        with pytest.raises(JournalUnavailable) as caught:
            calls.do(("DEL", "run:run"), ("HSET", "run:run", "state", "failed"))
        assert place.contents() == before
        assert "slot is moving" in str(caught.value)
    finally:
        cluster_server.finish_move(place.namespace, *nodes)


def test_a_call_waits_for_a_slot_that_moves(cluster_server, place):
    end(place.store, "before")
    source, target = cluster_server.begin_move(place.namespace)
    cluster_server.move_keys(place.namespace, source, target, 3)
    cluster_server.ask(source, "CONFIG RESETSTAT")
    cluster_server.ask(target, "SCRIPT FLUSH")
    with ThreadPoolExecutor(1) as pool:
        claimed = pool.submit(place.store.claim, claim())
        wait_for(lambda: "errorstat_" in cluster_server.ask(source, "INFO errorstats"))
        cluster_server.finish_move(place.namespace, source, target)
        assert claimed.result().granted
    assert place.store.count(["all"]) == [[2]]
    assert place.store.blobs("before", ["m:a"]) == {"m:a": b"message"}


@pytest.mark.parametrize("info", ["+info", "-info"])
def test_a_subscription_left_on_another_node_proves_no_death(stack, cluster_server, place, info):
    for node in cluster_server.nodes:
        cluster_server.ask(node, "ACL SETUSER", *user("watcher", *LEAST, info))
    url, namespace = login(cluster_server.nodes[0].url, "watcher"), place.namespace
    watcher, quick, frozen = present(stack, url, namespace, "watcher", "quick", "frozen")
    cluster_server.finish_move(namespace, *cluster_server.begin_move(namespace))
    for one in (quick, watcher, quick):
        one.keep()
        assert not any(watcher.is_gone(name) for name in ("quick", "frozen"))
        assert not any(quick.is_gone(name) for name in ("watcher", "frozen"))
        assert not any(frozen.is_gone(name) for name in ("watcher", "quick"))
    quick.close()
    wait_for(lambda: watcher.is_gone("quick"), 10, "proof of a real death")


def test_a_primary_that_falls_silent_is_left_for_its_replica(stack):
    cluster = stack.enter_context(RedisCluster())
    primary = cluster.primary("shop")
    replica, url = cluster.add_replica(primary), login(primary.url, "least")
    location = location_of(url)
    store = opened(stack, location, "shop", 0.5)
    once_it_answers(lambda: store.claim(claim()))
    watcher, _ = present(stack, url, "shop", "watcher", "frozen")
    helpers = opened(stack, pickle.loads(pickle.dumps(location)), "shop", 0.5)
    cluster.catch_up(primary, replica)

    primary._process.signal(signal.SIGSTOP)
    cluster.ask(replica, "CLUSTER FAILOVER TAKEOVER")
    once_it_answers(lambda: store.close(close()))
    assert once_it_answers(lambda: helpers.load("run")).head.state == "succeeded"

    primary.kill()
    [newcomer] = present(stack, login(replica.url, "least"), "shop", "newcomer")
    assert not newcomer.is_gone("frozen")
    once_it_answers(watcher.keep)
    assert not watcher.is_gone("frozen")
    with redis.Redis.from_url(replica.url) as client:
        assert len(client.pubsub_channels("failwell:{shop}:present:*")) == 2
