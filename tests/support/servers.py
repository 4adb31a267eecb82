"""Throwaway Redis, PostgreSQL and RabbitMQ servers, each on a free loopback port."""

import itertools
import os
import pwd
import socket
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from signal import SIGINT, SIGQUIT, SIGTERM
from typing import Any
from urllib.parse import quote

from support.ports import HOST, free_port
from support.processes import Process, clean_environment
from support.programs import find_program
from support.waiting import wait_for

# A test may point tempfile at a folder of its own, which a server that it starts would outlive.
_TEMPORARY = tempfile.gettempdir()


class Server(ABC):
    """As a context manager, a server starts on entry and is gone, with its data, on exit.

    Data always survives `stop()` and `restart()`. Only with `persistent=True` is it written
    through to disk, so that it survives `kill()` too.
    """

    _ready_signs: tuple[str, ...]
    _stop_signal = SIGTERM

    def __init__(self, *, persistent: bool = False) -> None:
        self.persistent = persistent
        self.port = free_port()
        prefix = f"failwell-{self._name.lower()}-"
        self._folder = tempfile.TemporaryDirectory(prefix=prefix, dir=_TEMPORARY)
        self.folder = Path(self._folder.name)
        self._process: Process | None = None
        self._numbers = itertools.count(1)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    @abstractmethod
    def url(self) -> str:
        """The URL of the default database."""

    @abstractmethod
    def fresh(self) -> str:
        """Return the URL of a new, empty database."""

    @abstractmethod
    def _launch(self) -> Process: ...

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def pid(self) -> int | None:
        return self._process.pid if self.alive() else None

    def alive(self) -> bool:
        return self._process is not None and self._process.alive()

    def log(self) -> str:
        """The server's output since its last start."""
        return self._process.log() if self._process else ""

    def start(self):
        if not self.alive():
            self.kill()  # Clears up after a server that ended by itself.
            self._process = self._launch()
            # The log, unlike a connection, cannot mistake another server on the port for ours.
            self._process.wait_until_ready(*self._ready_signs)
        return self

    def stop(self) -> None:
        """Shut down cleanly, keeping the port and the data for `start()`."""
        if self._process:
            self._process.stop(sig=self._stop_signal)

    def kill(self) -> None:
        """Crash."""
        if self._process:
            self._process.kill()

    def restart(self) -> None:
        self.stop()
        self.start()

    def close(self) -> None:
        """End the server and delete its data."""
        self.kill()
        self._folder.cleanup()


class Redis(Server):
    """`args` go to redis-server after ours, with "{port}" replaced by the server's port.

    For TLS pass `--port 0 --tls-port {port}` and the certificate options. For a sentinel pass
    `--sentinel monitor NAME HOST PORT QUORUM`. The URL's scheme follows.
    """

    _DATABASES = 4096
    _ready_signs = ("Ready to accept connections", "Sentinel ID is")

    def __init__(
        self, args: Sequence[object] = (), *, password: str | None = None, persistent: bool = False
    ) -> None:
        self._program = find_program("redis-server", package="redis-server")
        super().__init__(persistent=persistent)
        self._args = [str(arg).replace("{port}", str(self.port)) for arg in args]
        self._password = password

    @property
    def url(self) -> str:
        return self._url(0)

    def fresh(self) -> str:
        database = next(self._numbers)
        if database >= self._DATABASES:
            raise RuntimeError("This Redis has handed out all its databases: start another")
        return self._url(database)

    def _url(self, database: int) -> str:
        scheme = "rediss" if "--tls-port" in self._args else "redis"
        if "--sentinel" in self._args:
            scheme = "sentinel"
        login = f":{quote(self._password, safe='')}@" if self._password else ""
        return f"{scheme}://{login}{HOST}:{self.port}/{database}"

    def _launch(self) -> Process:
        # A sentinel will not start without a file to keep its state in.
        config = self.folder / "redis.conf"
        config.touch()
        command = [self._program, config, "--bind", HOST, "--port", self.port]
        command += ["--databases", self._DATABASES]
        # A save point that never comes: its only effect is a snapshot at a clean shutdown.
        command += ["--save", 10**9, 1]
        if self.persistent:
            command += ["--appendonly", "yes", "--appendfsync", "always"]
        if self._password:
            command += ["--requirepass", self._password]
        return Process(self._name, [*command, *self._args], cwd=self.folder)


class Postgres(Server):
    _ready_signs = ("database system is ready to accept connections",)
    _stop_signal = SIGINT  # SIGTERM would wait for every client to leave.

    def __init__(self, *, persistent: bool = False) -> None:
        # Debian keeps the server's programs off PATH.
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._bin = find_program("initdb", package="postgresql", prefer=debian).resolve().parent
        super().__init__(persistent=persistent)
        self._options: dict[str, Any] = {"cwd": self.folder, "env": clean_environment("PG")}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._options.update(user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[])

    @property
    def url(self) -> str:
        return self._url("postgres")

    def fresh(self) -> str:
        database = f"fresh_{next(self._numbers)}"
        address = [f"--host={HOST}", f"--port={self.port}", "--username=postgres"]
        _run([self._bin / "createdb", *address, database], **self._options)
        return self._url(database)

    def kill(self) -> None:
        # PostgreSQL's own way to crash. SIGKILL would miss the backends, which leave the process
        # group, and would leak a shared memory segment.
        if self._process:
            self._process.stop(sig=SIGQUIT)

    def _url(self, database: str) -> str:
        return f"postgresql+psycopg://postgres@{HOST}:{self.port}/{database}"

    def _launch(self) -> Process:
        data = self.folder / "data"
        if not data.exists():
            setup = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            _run([self._bin / "initdb", *setup, "--no-sync", data], **self._options)
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if self.persistent else "off",
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return Process(self._name, [self._bin / "postgres", "-D", data, *flags], **self._options)


class RabbitMQ(Server):
    """RabbitMQ writes durable queues to disk either way, so `persistent` changes nothing."""

    _ready_signs = ("Server startup complete",)
    # Loopback only, one scheduler, and no spinning while idle.
    _ERLANG_FLAGS = (
        "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false "
        "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none"
    )
    # Celery's default queues need two features that newer releases deny unless asked.
    _CONFIG = """[{rabbit, [
        {permit_deprecated_features, #{global_qos => true, transient_nonexcl_queues => true}}
    ]}].
    """

    def __init__(self, *, persistent: bool = False) -> None:
        # The scripts on Debian's PATH switch to the system's own user and folders.
        debian = [Path("/usr/lib/rabbitmq/bin")]
        self._program = find_program("rabbitmq-server", package="rabbitmq-server", prefer=debian)
        self._epmd_program = find_program("epmd", package="rabbitmq-server")
        super().__init__(persistent=persistent)
        self._epmd: Process | None = None
        self._epmd_port = free_port()
        self._env = self._environment()

    @property
    def url(self) -> str:
        return self._url("/")

    def fresh(self) -> str:
        vhost = f"fresh_{next(self._numbers)}"
        # One call instead of add_vhost and set_permissions, since each boots an Erlang VM.
        self.ctl(
            "eval",
            f'V = <<"{vhost}">>, U = <<"guest">>, All = <<".*">>, ok = rabbit_vhost:add(V, U),'
            "ok = rabbit_auth_backend_internal:set_permissions(U, V, All, All, All, U).",
        )
        return self._url(vhost)

    def ctl(self, *args: str) -> str:
        """Run rabbitmqctl against this server and return its output."""
        return _run([self._program.with_name("rabbitmqctl"), *args], env=self._env, cwd=self.folder)

    def stop(self) -> None:
        super().stop()
        self.kill()

    def kill(self) -> None:
        super().kill()
        if self._epmd:
            self._epmd.kill()

    def _url(self, vhost: str) -> str:
        return f"amqp://guest:guest@{HOST}:{self.port}/{vhost}"

    def _environment(self) -> dict[str, str]:
        settings = {
            "HOME": self.folder,  # For the Erlang cookie.
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": self._epmd_port,
            "ERL_FLAGS": self._ERLANG_FLAGS,
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": HOST,
            "RABBITMQ_NODE_PORT": self.port,
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": self.folder / "rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.folder / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "enabled_plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "log",
            "RABBITMQ_LOGS": "-",
            # With this the start script becomes the server instead of forking it, so that `pid`
            # is the server's. The next setting takes the input away again.
            "RABBITMQ_ALLOW_INPUT": "true",
            "RABBITMQ_SERVER_ERL_ARGS": "-noinput",
        }
        inherited = clean_environment("RABBITMQ_", "ERL_")
        return inherited | {name: str(value) for name, value in settings.items()}

    def _launch(self) -> Process:
        (self.folder / "rabbitmq.conf").touch()
        (self.folder / "advanced.config").write_text(self._CONFIG)
        # Left to itself, Erlang starts a shared name server on every interface and never ends it.
        self._epmd = Process("epmd", [self._epmd_program], env=self._env, cwd=self.folder)
        wait_for(lambda: _accepts(self._epmd_port), what="epmd to listen")
        return Process(self._name, [self._program], env=self._env, cwd=self.folder)


def _run(command: Sequence[Path | str], **options: Any) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, **options
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
