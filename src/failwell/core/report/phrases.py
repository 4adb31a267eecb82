"""The wording that the command line and the dashboard share."""

import re
from datetime import datetime, timezone

from failwell.core.redaction.redact import one_line

#: What each kind of cause is called.
KINDS = {"item": "failed items", "allowed": "allowed failure"}

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# "actions" is in the tracebacks that the first release stored.
_PLUMBING = re.compile(
    r'(?:^  File "[^"\n]*(?:-packages/(?:celery|kombu|billiard)'
    r"|/failwell/(?:hooks|actions|engine|maintenance|loops|adapters))/"
    r".*\n(?:    .*\n)*)+",
    re.MULTILINE,
)
_SPANS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def kind(name: str) -> str:
    return KINDS.get(name, name)


def short_id(id: str) -> str:
    return id[:8] if _UUID.fullmatch(id) else id


def span(seconds: float) -> str:
    for size, unit in _SPANS:
        if seconds >= 2 * size:
            return f"{int(seconds // size)} {unit}"
    return f"{int(max(seconds, 0) * 1000)} ms"


def ago(moment: datetime | None) -> str:
    if moment is None:
        return "unknown"
    seconds = (datetime.now(timezone.utc) - moment).total_seconds()
    return "just now" if seconds < 5 else f"{span(seconds)} ago"


def took(start: datetime | None, end: datetime | None) -> str:
    return span((end - start).total_seconds()) if start and end else ""


def size(number: float) -> str:
    for unit in ("bytes", "KB", "MB"):
        if number < 1024:
            return f"{number:.0f} {unit}"
        number /= 1024
    return f"{number:.1f} GB"


def own_frames(traceback: str) -> str:
    """A traceback without Celery's and failwell's frames, unless it has no others."""

    def folded(frames: re.Match[str]) -> str:
        number = len(re.findall("^  File ", frames[0], re.MULTILINE))
        return f"  ... {count(number, 'frame')} in Celery\n"

    short = _PLUMBING.sub(folded, traceback)
    return short if '\n  File "' in short else traceback


def lines(text: str) -> str:
    """Text with its line breaks kept, and every other control character spelled out."""
    return "\n".join(one_line(line.expandtabs(4)) for line in text.split("\n"))
