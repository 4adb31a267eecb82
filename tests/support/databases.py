"""A throwaway MariaDB, and a PgBouncer in front of a throwaway PostgreSQL."""

import os
import pwd
import subprocess
from collections.abc import Sequence
from pathlib import Path

from support.ports import HOST
from support.processes import Process, clean_environment
from support.programs import find_program
from support.servers import Postgres, Server

_SBIN = [Path("/usr/sbin")]


class MariaDB(Server):
    """Its defaults are the least helpful that a user may have. `args` go to mariadbd after ours."""

    _ready_signs = ("ready for connections",)

    def __init__(self, args: Sequence[str] = (), *, persistent: bool = False) -> None:
        self._program = find_program("mariadbd", package="mariadb-server", prefer=_SBIN)
        self._installer = find_program("mariadb-install-db", package="mariadb-server")
        super().__init__(persistent=persistent)
        self._args = args

    @property
    def url(self) -> str:
        return self._url("test")

    def fresh(self) -> str:
        database = f"fresh_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {database}")
        return self._url(database)

    def sql(self, *statements: str) -> tuple:
        """Returns the rows of the last."""
        import pymysql

        login = {"host": HOST, "port": self.port, "user": "root", "ssl_disabled": True}
        with pymysql.connect(**login, autocommit=True) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return cursor.fetchall()

    def _url(self, database: str) -> str:
        # Or PyMySQL would read the system's certificates for every connection.
        return f"mysql+pymysql://root@{HOST}:{self.port}/{database}?ssl_disabled=true"

    def _launch(self) -> Process:
        data, env = self.folder / "data", clean_environment("MYSQL", "MARIADB")
        shared = ["--no-defaults", f"--datadir={data}", f"--tmpdir={self.folder}"]
        shared += ["--innodb-log-file-size=32M", "--skip-name-resolve"]
        if os.geteuid() == 0:
            shared += ["--user=root"]
        if not self.persistent:
            shared += ["--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"]
            shared += ["--innodb-flush-method=nosync"]
        if not data.exists():
            setup = [self._installer, *shared, "--auth-root-authentication-method=normal"]
            subprocess.run(setup, env=env, check=True, capture_output=True)
        place = [f"--bind-address={HOST}", f"--port={self.port}", f"--socket={self.folder}/socket"]
        defaults = ["--character-set-server=latin1", "--default-time-zone=+05:00"]
        command = [self._program, *shared, *place, *defaults, *self._args]
        return Process(self._name, command, env=env, cwd=self.folder)


class PgBouncer(Server):
    """In transaction mode. It lends each transaction the connection that has been idle longest."""

    _ready_signs = ("process up",)

    def __init__(self, behind: Postgres, users: Sequence[str] = ()) -> None:
        self._program = find_program("pgbouncer", package="pgbouncer", prefer=_SBIN)
        super().__init__()
        self._behind, self._users = behind, ["postgres", *users]

    @property
    def url(self) -> str:
        return self.through(self._behind.url)

    def fresh(self) -> str:
        return self.through(self._behind.fresh())

    def through(self, url: str) -> str:
        return url.replace(f":{self._behind.port}/", f":{self.port}/")

    def _launch(self) -> Process:
        (self.folder / "users").write_text("".join(f'"{user}" ""\n' for user in self._users))
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self._behind.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
            "server_round_robin = 1\n"
        )
        options = {}
        if os.geteuid() == 0:  # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        return Process(self._name, [self._program, "pgbouncer.ini"], cwd=self.folder, **options)
