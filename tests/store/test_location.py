"""Where an app's journal is found, and that it gets there as Celery itself does."""

import pickle
import ssl
import traceback
from contextlib import ExitStack

import pytest
import redis
from celery import Celery
from celery.exceptions import ImproperlyConfigured

from failwell.context import AppContext
from failwell.errors import JournalUnavailable
from support import Redis, RedisCluster, wait_for
from support.journals import claim, location_of
from support.ports import HOST, free_port
from support.programs import make_certificate

PASSWORD = "hunter2/@#secret"


@pytest.fixture
def site_of():
    with ExitStack() as stack:

        def make(name="shop", **settings):
            app = stack.enter_context(Celery(name, set_as_current=False))
            app.conf.update({"broker_url": "memory://"} | settings)
            context = AppContext.of(app)
            if context.journal:
                stack.callback(context.journal.disconnect)
            return context

        yield make


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def tls_server(certificate):
    """It wants a client certificate and a password."""
    cert, key = certificate
    files = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
    with Redis(["--port", 0, "--tls-port", "{port}", *files], password=PASSWORD) as server:
        yield server


def sentinel_of(master, *args):
    watch = ["--sentinel", "monitor", "main", HOST, master.port, 1]
    return Redis([*args, *watch, "--sentinel", "auth-pass", "main", PASSWORD], password="watcher")


SENTINEL_OPTIONS = {"master_name": "main", "sentinel_kwargs": {"password": "watcher"}}


def sentinel_url(master, *ports):
    url = "sentinel://" + master.fresh().partition("://")[2]
    return ";".join(url.replace(f":{master.port}/", f":{port}/") for port in ports)


def write_through(context):
    """With a copy of the location, as the heartbeat's helper process gets after the first beat."""
    context.store.now()
    location = context.journal.location
    assert "hunter2" not in f"{location.label} {location} {context.settings}"
    store = pickle.loads(pickle.dumps(location)).open(context.namespace, 30)
    store.claim(claim())
    store.disconnect()
    assert context.store.find("run") == ["run"]


def runs_at(url, namespace="shop"):
    store = location_of(url).open(namespace, 30)
    try:
        return store.find("run")
    finally:
        store.disconnect()


@pytest.mark.parametrize("winner", ["setting", "redis", "postgres", "sqlite", "broker"])
def test_the_order_of_places(request, site_of, redis_server, tmp_path, winner):
    broker, url = redis_server.fresh(), redis_server.fresh()
    if winner == "postgres":
        url = "db+" + request.getfixturevalue("postgres_server").fresh()
    elif winner == "sqlite":
        url = f"db+sqlite:///{tmp_path}/results.db"
    settings = {
        "setting": {"failwell_backend": url, "result_backend": redis_server.fresh()},
        "broker": {"result_backend": "rpc://"},
    }.get(winner, {"result_backend": url})
    write_through(site_of(broker_url=broker, **settings))
    assert runs_at(broker if winner == "broker" else url) == ["run"]


@pytest.mark.parametrize("backend", [None, "cache+memory://", "db+sqlite://"])
def test_no_journal(site_of, backend):
    context = site_of(result_backend=backend)
    with pytest.raises(JournalUnavailable, match="Set failwell_backend"):
        _ = context.store


@pytest.mark.parametrize("off", ["off", " None ", False])
def test_it_can_be_turned_off(site_of, redis_server, off):
    assert site_of(broker_url=redis_server.url, failwell_backend=off).journal is None


@pytest.mark.parametrize("scheme", ["postgres", "DB+PostgreSQL", "postgresql+asyncpg"])
def test_postgres_urls_as_people_have_them(site_of, postgres_server, scheme):
    url = f"{scheme}://postgres:hunter2@{postgres_server.url.partition('@')[2]}"
    write_through(site_of(scheme, failwell_backend=url))


def test_a_relative_sqlite_path_stays_put(site_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context = site_of(failwell_backend="sqlite:///journal.db")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    write_through(context)
    assert runs_at(f"sqlite:///{tmp_path}/journal.db") == ["run"]


@pytest.mark.parametrize("way", ["options", "url"])
@pytest.mark.parametrize("setting", ["result_backend", "broker_url", "failwell_backend"])
def test_tls(site_of, tls_server, certificate, setting, way):
    cert, key = certificate
    files = {"ssl_ca_certs": cert, "ssl_certfile": cert, "ssl_keyfile": key}
    url, settings = tls_server.fresh(), {}
    if way == "url" or setting == "failwell_backend":
        required = "CERT_REQUIRED" if way == "url" else "required"
        url += f"?ssl_cert_reqs={required}" + "".join(f"&{k}={v}" for k, v in files.items())
    else:
        name = "broker_use_ssl" if setting == "broker_url" else "redis_backend_use_ssl"
        settings[name] = files | {"ssl_cert_reqs": ssl.CERT_REQUIRED}
    context = site_of(**settings, **{setting: url})
    write_through(context)
    assert context.journal.location.label.startswith(f"rediss://{HOST}:{tls_server.port}/")


def test_a_cluster_over_tls(site_of, certificate):
    cert, key = certificate
    with RedisCluster(certificate) as cluster:
        other = next(node for node in cluster.nodes if node is not cluster.primary("shop"))
        url = f"{other.url}?ssl_ca_certs={cert}&ssl_certfile={cert}&ssl_keyfile={key}"
        write_through(site_of(failwell_backend=url))
        assert cluster.ask(cluster.primary("shop"), "EXISTS", "failwell:{shop}:run:run")


def test_an_unknown_certificate_is_refused(site_of, tls_server):
    with pytest.raises(JournalUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        site_of(failwell_backend=tls_server.url).store.now()


@pytest.mark.parametrize("setting", ["result_backend", "broker_url", "failwell_backend"])
def test_sentinel(site_of, setting):
    with Redis(password=PASSWORD) as master, sentinel_of(master) as sentinel:
        owner = "broker" if setting == "broker_url" else "result_backend"
        options = {f"{owner}_transport_options": SENTINEL_OPTIONS | {"global_keyprefix": "acme."}}
        # The first sentinel is down.
        url = sentinel_url(master, free_port(), sentinel.port)
        write_through(site_of(**options, **{setting: url}))
        with redis.Redis(HOST, master.port, 1, PASSWORD) as client:
            assert client.exists("acme.failwell:shop:run:run")


@pytest.mark.parametrize("owner", ["broker", "result_backend"])
def test_sentinel_with_a_tls_master(site_of, tls_server, certificate, owner):
    cert, key = certificate
    files = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
    tls = {"ssl_ca_certs": cert, "ssl_certfile": cert, "ssl_keyfile": key}
    tls["ssl_cert_reqs"] = ssl.CERT_REQUIRED
    with sentinel_of(tls_server, "--tls-replication", "yes", *files) as sentinel:
        url = sentinel_url(tls_server, sentinel.port)
        settings = {"result_backend": url, "redis_backend_use_ssl": tls}
        if owner == "broker":
            settings = {"broker_url": url, "broker_use_ssl": tls}
        write_through(site_of(**settings, **{f"{owner}_transport_options": SENTINEL_OPTIONS}))


def test_sentinel_leads_to_the_new_master(site_of):
    with (
        Redis(password=PASSWORD) as old,
        Redis(password=PASSWORD) as new,
        sentinel_of(old) as watch,
    ):
        url = sentinel_url(old, watch.port)
        store = site_of(result_backend=url, result_backend_transport_options=SENTINEL_OPTIONS).store
        store.claim(claim("before"))
        with redis.Redis(HOST, watch.port, password="watcher") as client:
            client.execute_command("SENTINEL REMOVE", "main")
            client.execute_command("SENTINEL MONITOR", "main", HOST, new.port, 1)
            client.execute_command("SENTINEL SET", "main", "auth-pass", PASSWORD)
        with redis.Redis.from_url(old.url) as client:
            client.replicaof(HOST, new.port)

        def write():
            try:
                return store.claim(claim())
            except JournalUnavailable:
                return None

        wait_for(write, what="a write to the new master")
        assert runs_at(new.fresh()) == ["run"]


@pytest.mark.parametrize(
    ("setting", "scheme"),
    [
        ("result_backend", "redis+socket"),
        ("broker_url", "redis+socket"),
        ("failwell_backend", "unix"),
    ],
)
def test_a_unix_socket(site_of, tmp_path_factory, setting, scheme):
    path = tmp_path_factory.mktemp("s") / "redis"
    with Redis(["--unixsocket", path]) as server:
        wait_for(path.exists)
        write_through(site_of(**{setting: f"{scheme}://{path}"}))
        assert runs_at(server.url) == ["run"]


@pytest.mark.parametrize("owner", ["broker", "result_backend"])
def test_key_prefixes_keep_apps_and_their_spools_apart(site_of, redis_server, owner):
    url = {"broker_url" if owner == "broker" else owner: redis_server.fresh()}
    one, two = (
        site_of(**url, **{f"{owner}_transport_options": {"global_keyprefix": prefix}})
        for prefix in ("one:", "two:")
    )
    one.journal.keep([claim()])
    two.journal.replay()
    one.journal.replay()
    assert (one.store.find("run"), two.store.find("run")) == (["run"], [])
    with redis.Redis.from_url(*url.values()) as client:
        assert {key.split(b"failwell")[0] for key in client.scan_iter()} == {b"one:"}


def test_apps_differ_by_name_queue_or_namespace(site_of, redis_server):
    shared = {"broker_url": redis_server.fresh()}
    write_through(site_of("shop", **shared))
    for name, settings, seen in [
        ("shop", {}, ["run"]),
        ("renamed", {"failwell_namespace": "shop"}, ["run"]),
        ("billing", {}, []),
        ("shop", {"task_default_queue": "staging"}, []),
        ("shop", {"failwell_namespace": "shop:run"}, []),
    ]:
        assert site_of(name, **shared, **settings).store.find("run") == seen


@pytest.mark.parametrize(
    "url",
    [
        "oracle://user:hunter2@db.invalid/x",
        "mysql://user:hunter2@db.invalid",
        "mysql://user:p@hunter2@db.invalid/x",
        "user:hunter2@db.invalid:6379",
        "hunter2",
        "amqp://db.invalid?password=hunter2",
        "redis://:hunter2@db.invalid:port/0",
        "redis://:hunter2@db.invalid/journal",
        "redis://:12/hunter2@db.invalid/0",
        "redis://user:12#hunter2@db.invalid/0",
        "redis://db.invalid/0?pasword=hunter2",
        "redis://",
        "sentinel://:hunter2@db.invalid/0",
        "postgresql://user:hunter2@db.invalid:port/x",
        "postgresql://user:p@hunter2@db.invalid/x",
        "postgresql:/user:hunter2@db.invalid",
        "postgresql",
        "sqlite://",
        "sqlite://journal.db",
        "sqlite:///journal.db?timeout=long",
    ],
)
def test_a_bad_url_names_the_setting_and_hides_its_password(site_of, url):
    with pytest.raises(ImproperlyConfigured, match="failwell_backend") as caught:
        site_of(failwell_backend=url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_no_password_shows_when_a_server_refuses(site_of, postgres_server, caplog):
    with Redis(password="right") as server:
        for url in (
            server.url.replace("right", "hunter2"),
            f"redis://{HOST}:{free_port()}/0?password=hunter2",
            postgres_server.url.replace("postgres@", "nobody:hunter2@"),
            f"postgresql://{HOST}:{free_port()}/x?password=hunter2",
        ):
            journal = site_of(failwell_backend=url).journal
            assert journal.ask(lambda store: store.now()) is None
            with pytest.raises(JournalUnavailable) as caught:
                journal.store.now()
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caplog.text.count("is unreachable") == 4
    assert "hunter2" not in caplog.text
