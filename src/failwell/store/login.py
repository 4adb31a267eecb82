"""What the app does as it connects to its database, beyond what its URL or settings say.

The journal never keeps a connection that the app has made, which may belong to a pool and would
go back there with the journal's settings. It looks at one, and then connects in the same way.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from failwell.core.redaction.redact import one_line

#: In seconds.
CONNECT_TIMEOUT = 10
#: Options that decide how values and warnings come back, which is for the journal to say.
_CONVERSIONS = {"context", "cursor_factory", "row_factory"}
_CONVERSIONS |= {"conv", "converter_class", "cursorclass", "raise_on_warnings"}
_SETTINGS = """
    SELECT nullif(current_setting('role'), 'none'),
        (SELECT setting FROM pg_settings WHERE name = 'search_path' AND source = 'session')"""


def unpooled(options: Mapping[str, object]) -> dict[str, object]:
    """Without those that would take a connection from the app's pool, and leave it short."""
    return {name: value for name, value in options.items() if name.partition("_")[0] != "pool"}


def for_connecting(options: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in unpooled(options).items() if name not in _CONVERSIONS}


class Way(NamedTuple):
    #: The driver's arguments.
    options: Mapping[str, object] = {}
    #: PostgreSQL's ``role`` and ``search_path``, where the app changes them.
    settings: Mapping[str, str] = {}

    def __repr__(self) -> str:
        """Without the password, since Sentry sends the variables of a traceback."""
        return f"Way(options={list(self.options)}, settings={self.settings})"

    @classmethod
    def of(cls, connection: Any, options: Mapping[str, object], postgres: bool) -> "Way":
        """``connection`` is the driver's, and was asked for with ``options``."""
        options, info = for_connecting(options), getattr(connection, "info", None)
        # A hook may have connected as someone else. Not every driver tells.
        for name in ("user", "password"):
            value = getattr(info if postgres else connection, name, None)
            if value and isinstance(value, str | bytes):
                options[name] = value
        if not postgres:
            return cls(options)
        with closing(connection.cursor()) as cursor:
            cursor.execute(_SETTINGS)
            found = zip(("role", "search_path"), cursor.fetchone(), strict=True)
        return cls(options, {name: value for name, value in found if value})


@dataclass
class Login:
    #: The app's way, as it was last seen.
    way: Way = field(default_factory=Way)
    #: Connects once as the app would now. It stays in this process.
    ask_app: Callable[[], Way] | None = None
    #: Why ``way`` may not be the app's.
    doubt: str = ""

    @classmethod
    def like(cls, ask_app: Callable[[], Way], settings: Mapping[str, str]) -> "Login":
        """``settings`` are those that the app's configuration states."""

        def ask() -> Way:
            way = ask_app()
            return way._replace(settings={**way.settings, **settings})

        return cls(Way({}, settings), ask, "the app has not connected yet")

    def refresh(self) -> bool:
        """Whether the app can connect."""
        if self.ask_app is None:
            return False
        try:
            self.adopt(self.ask_app())
        except Exception as error:
            if self.doubt:
                self.doubt = f"the app cannot connect: {type(error).__name__}: {one_line(error)}"
            return False
        return True

    def adopt(self, way: Way) -> None:
        self.way, self.doubt = way, ""

    def __getstate__(self) -> dict[str, object]:
        return vars(replace(self, ask_app=None))
