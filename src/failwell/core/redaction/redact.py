"""Short, redacted text for arguments and errors; and text that is safe on one line."""

import html
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

from failwell.core.redaction import objects, secrets
from failwell.core.redaction.secrets import Span

MASK = "***"
SUMMARY_LENGTH = 300

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SEQUENCES = (list, tuple, set, frozenset)
#: The modules whose objects print as their value and nothing more.
_PRINTABLE = ("datetime", "decimal", "uuid")
_MAX_DEPTH = 8
_HEAD = 40


def one_line(text: object) -> str:
    """Text with its line breaks and terminal escapes spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _spellings(secret: str) -> set[str]:
    """How a library may have escaped a value on its way into an error."""
    if secret.isascii() and secret.isalnum():
        return {secret}
    data = secret.encode(errors="replace")
    in_urls = {quote(data, safe) for safe in ("", "/", "!*'()", "!#$%&'()*+,/:;=?@[]")}
    in_urls |= {quote_plus(data), quote(quote(data, ""), "")}
    in_urls |= {re.sub("%..", lambda match: match[0].lower(), one) for one in in_urls}
    in_json = {json.dumps(secret, ensure_ascii=only)[1:-1] for only in (True, False)}
    in_json |= {one.replace("/", "\\/") for one in in_json}
    escaped = in_json | {repr(secret)[1:-1], repr(secret + '"')[1:-2], repr(data)[2:-1]}
    twice = {one.replace("\\", "\\\\") for one in escaped}
    twice |= {json.dumps(one)[1:-1] for one in escaped}
    return {secret, unquote(secret), html.escape(secret), *in_urls, *escaped, *twice}


def _copies(values: Iterable[str], text: str) -> Iterator[Span]:
    for value in values:
        for spelling in _spellings(value):
            if spelling[:_HEAD] not in text:
                continue
            pattern = re.escape(spelling[:_HEAD])
            if len(spelling) < 6:
                # A short value is masked only as a whole word, or it would riddle the text.
                pattern = rf"(?<!\w){pattern}(?!\w)"
            elif len(spelling) > _HEAD:  # Whoever printed it may have cut it short.
                pattern += r"[^'\"\n]*"
                whole = text.find(spelling)
                while whole >= 0:
                    yield whole, whole + len(spelling)
                    whole = text.find(spelling, whole + len(spelling))
            yield from (match.span() for match in re.finditer(pattern, text))


def _masked(text: str, spans: Iterable[Span]) -> str:
    parts, done = [], -1
    for start, end in sorted(spans):
        if start > done:
            parts += [text[max(done, 0) : start], MASK]
        done = max(done, end)
    return "".join(parts) + text[max(done, 0) :]


def _texts(value: object) -> set[str]:
    """Of a value that has no parts."""
    if isinstance(value, bytes):
        return {value.decode(errors="replace"), repr(value)[2:-1]}
    if isinstance(value, str):
        return {str.__str__(value)}
    if isinstance(value, bool) or (isinstance(value, int) and value.bit_length() > 4000):
        return set()
    if isinstance(value, int | float) or type(value).__module__ in _PRINTABLE:
        return {str(value), repr(value)}
    return set()


class Redactor:
    """Knows one call's secrets, and keeps them out of any text about that call."""

    def __init__(self, extra_names: tuple[str, ...] = ()) -> None:
        self._extra = extra_names
        self._secrets: set[str] = set()
        self._withheld: set[str] = set()

    def is_secret(self, name: object, value: object = "") -> bool:
        """Whether its name makes a value a secret."""
        if not isinstance(name, str) or not secrets.is_secret_name(name[:200], self._extra):
            return False
        if value is None or isinstance(value, bool):
            return False
        chosen = any(word in name.lower() for word in self._extra)
        return chosen or not (isinstance(value, int | float) and secrets.is_measure(name[:200]))

    def learn(self, value: object, secret: bool = False, shown: str = "", depth: int = 0) -> None:
        """Notes the secrets in a value. With ``shown``, whatever that text leaves out is one."""
        if depth > _MAX_DEPTH:
            return
        if isinstance(value, Mapping):
            if _is_signature(value):
                self.learn(value["args"], True, shown, depth + 1)
            for key, item in value.items():
                self.learn(item, secret or self.is_secret(key, item), shown, depth + 1)
        elif isinstance(value, _SEQUENCES):
            hidden = self._hidden_items(value)
            for index, item in enumerate(value):
                start = hidden.get(index)
                part = item[start:] if start else item
                self.learn(part, secret or start is not None, shown, depth + 1)
        elif texts := _texts(value):
            if secret or (shown and not any(text in shown for text in texts)):
                self._note(texts)
            for text in texts:
                head = text[:100_000]
                self._note(head[start:end] for start, end in secrets.spans(head, self._extra))
        else:
            self.learn(objects.attributes(value), secret, shown, depth + 1)

    def _note(self, texts: Iterable[str]) -> None:
        self._secrets.update(text for text in texts if len(text) >= 3)

    def withhold(self, value: object) -> None:
        """Notes every value in this, however short or deep, as one that must not be kept."""
        left, seen = [value], {}
        while left:
            one = left.pop()
            if id(one) in seen:
                continue
            seen[id(one)] = one
            if isinstance(one, Mapping):
                left += [*one.keys(), *one.values()]
            elif isinstance(one, _SEQUENCES):
                left += one
            elif texts := _texts(one):
                self._withheld.update(filter(str.strip, texts))
            elif not callable(one):
                left += objects.attributes(one).values()

    def finds_withheld(self, text: str) -> bool:
        return any(_copies(self._withheld, text))

    def _hidden_items(self, value: object) -> dict[int, int]:
        """As in ``("Authorization", "...")`` or a command line: each item, and from where in it."""
        if not isinstance(value, list | tuple):
            return {}
        if len(value) == 2 and self.is_secret(*value) and not value[0].startswith("-"):
            return {1: 0}
        return secrets.in_command(value[:200], self._extra)

    def scrub(self, text: str) -> str:
        found = secrets.spans(text, self._extra)
        if self._secrets or self._withheld:
            found += _copies(self._secrets | self._withheld, text)
        return _masked(text, found) if found else text

    def finds_secret(self, name: str, value: object) -> bool:
        """Whether there is a secret anywhere in a plain value."""
        own = Redactor(self._extra)
        own.learn({name: value})
        text = repr(value)
        return bool(own._secrets) or self.is_secret(name, value) or self.scrub(text) != text

    def summary(self, named: Sequence[tuple[str, object]]) -> str:
        """A call's arguments as short text."""
        for name, value in named:
            if self.is_secret(name, value):
                self.learn(value, secret=True)
        shown = [
            f"{name}={MASK if self.is_secret(name, value) else self._show(value, 0)}"
            for name, value in islice(named, 12)
        ]
        return shorten(", ".join(shown), SUMMARY_LENGTH)

    def _show(self, value: object, depth: int) -> str:
        if value is None or isinstance(value, bool | float):
            return repr(value)
        if isinstance(value, int):
            return repr(value) if value.bit_length() < 200 else "<int>"
        if isinstance(value, str):
            # Only the "@" after it shows that a URL has a password, which may be a long one.
            return repr(shorten(self.scrub(value[: 2200 if "://" in value[:200] else 200]), 60))
        if isinstance(value, Mapping) and _is_signature(value):
            return f"<{shorten(str(value['task']), 60)}>"
        if depth < 3 and isinstance(value, Mapping):
            items = [
                f"{self._show(key, 3)}: "
                + (MASK if self.is_secret(key, item) else self._show(item, depth + 1))
                for key, item in islice(value.items(), 5)
            ]
            return "{" + _some(items, len(value)) + "}"
        if depth < 3 and isinstance(value, _SEQUENCES):
            hidden = self._hidden_items(value[:6]) if isinstance(value, list | tuple) else {}
            items = [
                self._hide_from(item, hidden[index])
                if index in hidden
                else self._show(item, depth + 1)
                for index, item in enumerate(islice(value, 5))
            ]
            return "[" + _some(items, len(value)) + "]"
        if type(value).__module__ in _PRINTABLE:
            return str(value)
        return self._show_object(value, depth)

    def _show_object(self, value: object, depth: int) -> str:
        """Never by its own repr, which could show anything."""
        kind = type(value).__name__
        if depth >= 3 or self.is_secret(kind):
            return f"<{kind}>"
        if model := objects.primary_key(value):
            names, key = model
            hidden = any(self.is_secret(name, key) for name in names)
            return f"<{kind} {MASK if hidden else self._show(key, 3)}>"
        if (fields := objects.shown_fields(value)) is None:
            return f"<{kind}>"
        items = [
            f"{name}={MASK if self.is_secret(name, item) else self._show(item, depth + 1)}"
            for name, item in islice(fields.items(), 5 if depth else 12)
        ]
        return f"{kind}({_some(items, len(fields))})"

    @staticmethod
    def _hide_from(item: str, start: int) -> str:
        return repr(item[:start] + MASK) if start else MASK


def _is_signature(value: Mapping[object, object]) -> bool:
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

    def name(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> list[tuple[str, object]]:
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

    def __init__(self, args: Sequence[object]) -> None:
        self.secret = args


_Unnamed.__name__ = "hidden"
