"""Short, redacted text for arguments and errors; and text that is safe on one line."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

MASK = "***"
SUMMARY_LENGTH = 300

_ANYWHERE = (
    "password|passwd|passphrase|passcode|secret|token|credential|authorization|cookie|apikey|"
    "(?:api|access|private|signing|encryption|session|license|ssh|auth)[_ -]?key|"
    "session[_-]?id|card[_-]?number|credit[_-]?card"
)
_AS_A_WORD = "pass|pwd|pw|auth|otp|pin|jwt|bearer|dsn|cvv|ssn|signature|creds"
_SECRET_NAME = re.compile(f"{_ANYWHERE}|(?<![a-z])(?:{_AS_A_WORD})(?![a-z])")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]{0,256}:)([^\s/]{1,512})(?=@)")
_ASSIGNED = re.compile(
    rf"""((?:{_ANYWHERE})\w{{0,20}}(?:=|["']\s?:\s?)["']?)([^\s&,;'"(){{}}]+)"""
    r"|(bearer )([\w.~+/=-]{8,})",
    re.IGNORECASE,
)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SEQUENCES = (list, tuple, set, frozenset)
_MAX_DEPTH = 8
_HEAD = 40


def one_line(text: object) -> str:
    """Text with its line breaks and terminal escapes spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


@lru_cache(maxsize=4096)
def _is_secret(name: str, extra: tuple[str, ...]) -> bool:
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) or any(word in words for word in extra)


def _mask_patterns(text: str) -> str:
    if ":" not in text and "=" not in text and "earer " not in text:
        return text
    text = _URL_PASSWORD.sub(rf"\g<1>{MASK}", text)
    return _ASSIGNED.sub(lambda match: (match[1] or match[3]) + MASK, text)


class Redactor:
    """Knows one call's secrets, and keeps them out of any text about that call."""

    def __init__(self, extra_names: tuple[str, ...] = ()) -> None:
        self._extra = extra_names
        self._secrets: set[str] = set()

    def is_secret(self, name: object) -> bool:
        return isinstance(name, str) and _is_secret(name[:200], self._extra)

    def learn(self, value: Any, secret: bool = False, shown: str = "", depth: int = 0) -> None:
        """Notes the secrets in a value. With ``shown``, whatever that text leaves out is one."""
        if depth > _MAX_DEPTH:
            return
        if isinstance(value, Mapping):
            if _is_signature(value):
                self.learn(value["args"], True, shown, depth + 1)
            for key, item in value.items():
                self.learn(item, secret or self.is_secret(key), shown, depth + 1)
        elif isinstance(value, _SEQUENCES):
            secret = secret or self._is_secret_pair(value)
            for item in value:
                self.learn(item, secret, shown, depth + 1)
        elif isinstance(value, str | bytes | int) and not isinstance(value, bool):
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            if secret or (shown and text not in shown):
                self._secrets.update((text, repr(text)[1:-1]))
            elif "://" in text:
                self._secrets.update(match[2] for match in _URL_PASSWORD.finditer(text))
        elif hasattr(value, "__dict__"):
            self.learn(vars(value), secret, shown, depth + 1)

    def _is_secret_pair(self, value: Any) -> bool:
        """Such as ``("Authorization", "...")`` in a list of headers."""
        return isinstance(value, list | tuple) and len(value) == 2 and self.is_secret(value[0])

    def scrub(self, text: str) -> str:
        found = [secret for secret in self._secrets if len(secret) >= 3 and secret[:_HEAD] in text]
        for secret in sorted(found, key=len, reverse=True):
            if len(secret) < 6:
                # A short value is masked only as a whole word, or it would riddle the text.
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
                continue
            text = text.replace(secret, MASK)
            if len(secret) > _HEAD:  # Whoever printed it may have cut it short.
                text = re.sub(rf"{re.escape(secret[:_HEAD])}[^'\"\n]*", MASK, text)
        return _mask_patterns(text)

    def plain(self, value: Any, depth: int = 0) -> Any:
        """A redacted copy made of JSON's types. Raises ``TypeError`` for anything else."""
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, str):
            return self.scrub(value)
        if depth < _MAX_DEPTH and isinstance(value, list | tuple):
            if self._is_secret_pair(value):
                return [value[0], MASK]
            return [self.plain(item, depth + 1) for item in value]
        if depth < _MAX_DEPTH and isinstance(value, dict):
            return {
                str(key): MASK if self.is_secret(key) else self.plain(item, depth + 1)
                for key, item in value.items()
            }
        raise TypeError(type(value).__name__)

    def summary(self, named: Sequence[tuple[str, Any]]) -> str:
        """A call's arguments as short text."""
        for name, value in named:
            if self.is_secret(name):
                self.learn(value, secret=True)
        shown = [
            f"{name}={MASK if self.is_secret(name) else self._show(value, 0)}"
            for name, value in islice(named, 12)
        ]
        return shorten(", ".join(shown), SUMMARY_LENGTH)

    def _show(self, value: Any, depth: int) -> str:
        if value is None or isinstance(value, bool | float):
            return repr(value)
        if isinstance(value, int):
            return repr(value) if value.bit_length() < 200 else "<int>"
        if isinstance(value, str):
            return repr(shorten(self.scrub(value[:1000]), 60))
        if isinstance(value, Mapping) and _is_signature(value):
            return f"<{shorten(str(value['task']), 60)}>"
        if depth < 3 and isinstance(value, Mapping):
            items = [
                f"{self._show(key, 3)}: "
                + (MASK if self.is_secret(key) else self._show(item, depth + 1))
                for key, item in islice(value.items(), 5)
            ]
            return "{" + _some(items, len(value)) + "}"
        if depth < 3 and isinstance(value, _SEQUENCES):
            if self._is_secret_pair(value):
                return f"[{self._show(next(iter(value)), 3)}, {MASK}]"
            items = [self._show(item, depth + 1) for item in islice(value, 5)]
            return "[" + _some(items, len(value)) + "]"
        if type(value).__module__ in ("datetime", "decimal", "uuid"):
            return str(value)
        # An object's own repr could show anything.
        return f"<{type(value).__name__}>"


def _is_signature(value: Mapping[Any, Any]) -> bool:
    """Its positional arguments have no names to tell the secret ones by."""
    return "task" in value and "args" in value and "options" in value


def _some(items: list[str], total: int) -> str:
    return ", ".join(items) + (f", ... {total - len(items)} more" if total > len(items) else "")


class Parameters(NamedTuple):
    positional: tuple[str, ...] = ()
    #: The name of ``*args``, if there is one.
    rest: str | None = None
    #: How many of the positional ones have no default.
    required: int = 0

    def name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Pairs each argument with its parameter."""
        named = list(zip(self.positional, args, strict=False))
        extra = list(args[len(self.positional) :])
        missing = any(name not in kwargs for name in self.positional[len(args) : self.required])
        if args and (missing or (extra and not self.rest)):
            # The call does not fit the task, so any value could be under the wrong name.
            named = [("*args", _Unnamed(args))]
        elif extra:
            named.append((f"*{self.rest}", extra))
        return named + list(kwargs.items())


class _Unnamed:
    """Arguments whose parameters are unknown. They count as secret."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.secret = args


_Unnamed.__name__ = "hidden"
