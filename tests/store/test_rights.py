"""Redis users with few rights: the journal works, or says what to grant."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis

from failwell.context import AppContext
from failwell.errors import JournalUnavailable
from failwell.operate.doctor import examine
from failwell.store.locate import missing_rights, presence
from failwell.store.redis.access import rights
from failwell.store.redis.calls import Calls
from failwell.store.redis.store import RedisStore
from lab import Lab
from support import Redis, wait_for
from support.clusters import LEAST, login, user
from support.journals import claim, end, location_of

SHOP = ("+@all", "~shop_*", "&shop_*")


@pytest.fixture(scope="module")
def server():
    with Redis() as server:
        yield server


class Database(ExitStack):
    def __init__(self, server):
        super().__init__()
        self.url = server.fresh()
        self.admin = self.enter_context(redis.Redis.from_url(self.url))

    def grant(self, *rules):
        """Gives the URL of a user who has only these."""
        self.admin.execute_command("ACL SETUSER", "shop", "reset", *user("shop", *rules)[1:])
        return login(self.url, "shop")

    def open(self, url, prefix=""):
        location = location_of(url)
        location.options["global_keyprefix"] = prefix
        store = location.open("app", 30)
        self.callback(store.disconnect)
        return store

    def starts(self):
        return {key.decode().partition("app:")[0] for key in self.admin.keys("*failwell:*")}


@pytest.fixture
def db(server):
    with Database(server) as db:
        yield db


def test_every_command_of_the_journal_is_checked():
    folder = Path(rights.__file__).parents[1]
    files = [*folder.rglob("*.lua"), *folder.rglob("*.py")]
    used = {
        name
        for file in files
        for name in re.findall(r"""["']([A-Z]{3,})["'], ?""", file.read_text())
    }
    checked = set(re.findall("[A-Z]{3,}", f"{rights._READS} {rights._WRITES} {rights._OPTIONAL}"))
    arguments = {"COUNT", "LIMIT", "MATCH", "WITHSCORES", "ASK"}
    # The first is how a prefix is chosen, the second Celery's own, and the third only for doctor.
    assert used - checked - arguments == {"EVAL", "PUBLISH", "SCAN"}


@pytest.mark.parametrize(
    ("rule", "fix"),
    [
        ("-time", "+time"),
        ("-unlink", "+unlink"),
        ("-@set", "+scard +smembers +srandmember +sadd +srem"),
        ("-@scripting", "+eval"),
        ("-evalsha", "+evalsha"),
        ("-select", "+select"),
        ("resetkeys", "~failwell:*"),
    ],
)
def test_a_missing_right_is_named_and_nothing_is_half_written(db, rule, fix):
    store = db.open(db.grant(*LEAST, rule))
    with pytest.raises(JournalUnavailable, match=re.escape(f"Grant its user {fix},")):
        end(store, "run")
    assert db.admin.keys() == []
    db.grant(*LEAST)
    end(store, "run")
    assert store.load("run").head.state == "failed"


def test_time_that_is_taken_away_is_an_outage(db):
    store = db.open(db.grant(*LEAST))
    store.now()
    db.grant(*LEAST, "-time")
    with pytest.raises(JournalUnavailable):
        store.now()


def test_a_user_who_may_only_read_can_look(db):
    end(db.open(db.url), "run")
    assert db.open(db.grant(*LEAST, "-@write")).load("run").head.state == "failed"
    [(_, fix)] = missing_rights(location_of(db.grant(*LEAST, "-@write")), "app", 30)
    assert "+hset" in fix


@pytest.mark.parametrize(
    ("rule", "fix"),
    [("-info", "+info"), ("-pubsub", "+pubsub"), ("resetchannels", "+subscribe &failwell:app:*")],
)
def test_a_right_that_it_can_do_without_is_named(db, rule, fix):
    assert missing_rights(location_of(db.grant(*LEAST)), "app", 30) == []
    url = db.grant(*LEAST, rule)
    end(db.open(url), "run")
    assert [one[1] for one in missing_rights(location_of(url), "app", 30)] == [
        f"Grant its user {fix}"
    ]


def test_without_info_a_restart_is_still_no_proof_of_a_death():
    with Redis(["--user", *user("shop", *LEAST, "-info")]) as server, ExitStack() as stack:
        location = location_of(login(server.url, "shop"))
        frozen, new, dying = (presence(location, None, "app", name) for name in "abc")
        for one in (frozen, new, dying):
            stack.callback(one.close)
        frozen.keep()
        server.restart()
        new.keep()
        assert not new.is_gone("a")
        dying.keep()
        dying.close()
        wait_for(lambda: new.is_gone("c"), 10, "proof of a real death")


def test_doctor_passes_over_a_namespace_that_its_user_may_not_read(db, servers):
    db.open(db.url).claim(claim())
    url = db.grant("+@all", "~failwell:lab:*", "&*")
    with Lab(*servers("redis"), failwell_backend=url) as lab:
        found = examine(AppContext.of(lab.app), 0.01)
    assert [finding.level for finding in found if finding.subject == "journal"] == ["ok"]


def test_a_worker_does_not_register_with_a_server_that_never_had_its_connection(monkeypatch):
    with Redis() as server, ExitStack() as stack:
        frozen, new = (presence(location_of(server.url), None, "app", name) for name in "ab")
        for one in (frozen, new):
            stack.callback(one.close)
        frozen.keep()
        epoch = frozen._epoch
        # Between the look at its connection and the look at the epoch.
        monkeypatch.setattr(frozen, "_epoch", lambda: server.restart() or epoch())
        frozen.keep()
        new.keep()
        assert not new.is_gone("a")


def test_a_key_prefix_is_spelled_as_celerys_where_ours_is_denied(db):
    admins = db.open(db.url, "shop")
    assert admins.find("run") == []
    db.open(db.grant(*SHOP), "shop").claim(claim())
    assert admins.find("run") == ["run"]
    assert db.starts() == {"shop_failwell:"}


@pytest.mark.parametrize("first", ["old", "new"])
def test_a_journal_under_the_old_prefix_is_shared(db, first):
    old = RedisStore(Calls(location_of(db.url).pool(30), "shopfailwell:app:"))
    db.callback(old.disconnect)
    stores = {"old": old, "new": db.open(db.url, "shop")}
    assert stores.pop(first).claim(claim(owner="one.1")).granted
    assert not stores.popitem()[1].claim(claim(owner="two.1")).granted
    assert db.starts() == {"shopfailwell:"}


@pytest.mark.worker
def test_a_worker_keeps_within_the_keys_of_its_results(db, redis_server):
    options = {"result_backend_transport_options": {"global_keyprefix": "shop"}}
    with Lab(redis_server.fresh(), db.grant(*SHOP), **options) as lab:
        lab.worker(pool="solo")
        case = lab.case()
        assert lab.ended((case.step("a") | case.step("b")).delay()).state == "succeeded"
        assert db.admin.pubsub_channels("shop_failwell:lab:present:*")


@pytest.mark.worker
@pytest.mark.expects_log(r"Grant its user \+")
def test_a_worker_says_what_to_grant_and_runs_its_tasks(db, servers):
    managed = ("+@all", "~*", "-config", "-info", "-client", "-cluster", "-@pubsub", "-scan")
    with Lab(*servers("redis"), failwell_backend=db.grant(*managed, "-time")) as lab:
        worker = lab.worker(pool="solo")
        assert "Grant its user +time," in worker.log()
        case = lab.case()
        result = (case.step("a") | case.step("b")).delay()
        assert result.get(timeout=30) == "b(a())"

        db.grant(*managed)
        assert (lab.ended(result).state, case.names("start")) == ("succeeded", ["a", "b"])
        fix = "Grant its user +pubsub +subscribe &failwell:lab:*"
        assert fix in lab.worker(pool="solo").log()
        assert fix in [finding.fix for finding in examine(AppContext.of(lab.app), 0.1)]


def present(db, url, name, prefix=""):
    location = location_of(url)
    location.options["global_keyprefix"] = prefix
    db.callback((one := presence(location, None, "app", name)).close)
    one.keep()
    return one


def test_a_worker_that_may_subscribe_no_more_is_not_taken_for_dead(db):
    watcher, live = present(db, db.url, "watcher"), present(db, db.grant(*LEAST), "live")
    db.admin.execute_command("ACL SETUSER", "shop", "resetchannels")
    wait_for(lambda: not watcher.is_open("live"))
    live.keep()
    assert not watcher.is_gone("live")


def test_a_subscription_follows_the_journal_to_its_prefix(db):
    early = present(db, db.url, "early", "shop")
    db.open(url := db.grant(*SHOP), "shop").claim(claim())
    watcher = present(db, url, "watcher", "shop")
    early.keep()
    watcher.keep()
    assert not watcher.is_gone("early")
    assert watcher.is_open("early")


def test_a_journal_under_each_prefix_is_reported(db):
    location = location_of(db.url)
    location.options["global_keyprefix"] = "shop"
    db.open(db.url, "shop").claim(claim())
    assert missing_rights(location, "app", 30) == []
    db.open(db.grant(*SHOP), "shop").claim(claim())
    [(loss, fix)] = missing_rights(location, "app", 30)
    assert "shop_failwell:app:" in loss
    assert "~shopfailwell:app:* &shopfailwell:app:*" in fix
