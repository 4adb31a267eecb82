"""A throwaway Redis Cluster of three shards on loopback, and what can happen to one."""

from contextlib import ExitStack

import redis

from support.ports import HOST, free_port
from support.servers import Redis
from support.waiting import wait_for

_SHARDS = [(0, 5460), (5461, 10922), (10923, 16383)]
_OPTIONS = {
    "cluster-enabled": "yes",
    # Long, so that a busy machine causes no failover. A test that wants one shortens it.
    "cluster-node-timeout": 60_000,
    "cluster-replica-validity-factor": 0,
    "cluster-allow-replica-migration": "no",
    "repl-diskless-sync-delay": 0,
}

#: As the manual gives them.
LEAST = (
    *("~failwell:*", "&failwell:*", "+@read", "+@write", "+@scripting", "-@dangerous"),
    *("+select", "+time", "+info", "+ping", "+subscribe", "+pubsub"),
)


def user(name, *rules):
    """For ``ACL SETUSER``, or after ``--user``."""
    return [name, "on", ">secret", "resetchannels", *rules]


def login(url, name):
    return url.replace("//", f"//{name}:secret@")


class RedisCluster(ExitStack):
    """It has one database, so tests keep apart by namespace."""

    def __init__(self, certificate=None):
        """With the files of a certificate and its key, it speaks only TLS."""
        super().__init__()
        self.nodes, self._bus_ports, self._tls, self._client = [], {}, {}, {}
        if certificate:
            cert, key = certificate
            self._tls = {"tls-cert-file": cert, "tls-key-file": key, "tls-ca-cert-file": cert}
            self._tls |= {"port": 0, "tls-port": "{port}", "tls-cluster": "yes"}
            self._client = {"ssl_ca_certs": cert, "ssl_certfile": cert, "ssl_keyfile": key}

    def __enter__(self):
        with ExitStack() as undo:
            undo.callback(self.close)
            for epoch, slots in enumerate(_SHARDS, 1):
                node = self._new_node()
                self.ask(node, "CLUSTER ADDSLOTSRANGE", *slots)
                self.ask(node, "CLUSTER SET-CONFIG-EPOCH", epoch)
            for node in self.nodes:
                self._introduce(node)
            self.settle()
            undo.pop_all()
        return self

    @property
    def url(self):
        """For a user who has no more rights than the manual asks for."""
        return login(self.nodes[0].url, "least")

    def fresh(self):
        return self.url

    def _new_node(self):
        options = _OPTIONS | self._tls | {"cluster-port": free_port()}
        args = [part for name, value in options.items() for part in (f"--{name}", value)]
        self.nodes.append(
            node := self.enter_context(
                Redis([*args, "--user", *user("least", *LEAST, "+cluster|slots")])
            )
        )
        self._bus_ports[node] = options["cluster-port"]
        return node

    def _introduce(self, node):
        for other in self._live():
            if other is not node:
                self.ask(other, "CLUSTER MEET", HOST, node.port, self._bus_ports[node])

    def _live(self):
        return [node for node in self.nodes if node.alive()]

    def ask(self, node, command, *args):
        """The reply as Redis gives it."""
        with redis.Redis.from_url(node.url, decode_responses=True, **self._client) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command.split(), *args)

    def settle(self):
        def agreed():
            views = [self.ask(node, "CLUSTER SLOTS") for node in self._live()]
            owners = {str(sorted((*shard[:2], shard[2][1]) for shard in one)) for one in views}
            states = [self.ask(node, "CLUSTER INFO") for node in self._live()]
            return len(owners) == 1 and all("cluster_state:ok" in state for state in states)

        wait_for(agreed, what="the cluster's nodes to agree")

    def slot(self, namespace):
        return self.ask(self._live()[0], "CLUSTER KEYSLOT", namespace)

    def primary(self, namespace):
        slot, shards = self.slot(namespace), self.ask(self._live()[0], "CLUSTER SLOTS")
        [port] = [shard[2][1] for shard in shards if shard[0] <= slot <= shard[1]]
        return next(node for node in self.nodes if node.port == port)

    def add_replica(self, primary):
        replica, its_id = self._new_node(), self.ask(primary, "CLUSTER MYID")
        self._introduce(replica)
        wait_for(lambda: its_id in self.ask(replica, "CLUSTER NODES"))
        self.ask(replica, "CLUSTER REPLICATE", its_id)
        self.catch_up(primary, replica)
        for node in self._live():
            wait_for(lambda node=node: self._has_replica(node, its_id, replica))
        return replica

    def _has_replica(self, node, primary_id, replica):
        lines = self.ask(node, "CLUSTER NODES").splitlines()
        return any(f":{replica.port}@" in one and f"slave {primary_id}" in one for one in lines)

    def catch_up(self, primary, replica):
        """Waits until the replica has all that the primary has now."""
        self.ask(primary, "PUBLISH", "nobody", "")
        wait_for(lambda: "master_link_status:up" in self.ask(replica, "INFO replication"))
        offset = self.ask(primary, "ROLE")[1]
        wait_for(lambda: self.ask(replica, "ROLE")[4] >= offset, what="the replica to catch up")

    def stop_replicating(self, primary, replica):
        self.ask(replica, "CONFIG SET", "masterauth", "wrong")
        self.ask(primary, "CLIENT KILL TYPE replica")

    def crash(self, primary, replica):
        """The others find out, and elect the replica."""
        primary.kill()
        self._set_timeout(1000)
        wait_for(lambda: self.ask(replica, "ROLE")[0] == "master", what="the failover")
        self._set_timeout(_OPTIONS["cluster-node-timeout"])
        self.settle()

    def _set_timeout(self, milliseconds):
        for node in self._live():
            self.ask(node, "CONFIG SET", "cluster-node-timeout", milliseconds)

    def begin_move(self, namespace):
        """Gives the two nodes."""
        slot, source = self.slot(namespace), self.primary(namespace)
        primaries = [node for node in self._live() if self.ask(node, "ROLE")[0] == "master"]
        target = next(node for node in primaries if node is not source)
        self.ask(target, "CLUSTER SETSLOT", slot, "IMPORTING", self.ask(source, "CLUSTER MYID"))
        self.ask(source, "CLUSTER SETSLOT", slot, "MIGRATING", self.ask(target, "CLUSTER MYID"))
        return source, target

    def move_keys(self, namespace, source, target, count):
        if keys := self.ask(source, "CLUSTER GETKEYSINSLOT", self.slot(namespace), count):
            self.ask(source, "MIGRATE", HOST, target.port, "", 0, 30_000, "KEYS", *keys)
        return keys

    def finish_move(self, namespace, source, target):
        while self.move_keys(namespace, source, target, 100):
            pass
        owner = self.slot(namespace), "NODE", self.ask(target, "CLUSTER MYID")
        for node in dict.fromkeys([target, source, *self._live()]):
            if self.ask(node, "ROLE")[0] == "master":
                self.ask(node, "CLUSTER SETSLOT", *owner)
        self.settle()
