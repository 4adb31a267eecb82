"""Where a text has secrets, going by the names and the shapes in it.

Every pattern starts at a fixed mark or at the start of a word, and no two of its repeats can take
the same characters without a bound. So the time grows only with the length of the text.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

Span = tuple[int, int]

_ANYWHERE = (
    "password|passwd|passphrase|passcode|secret|token|credential|authorization|cookie|"
    "(?:api|access|private|signing|encryption|session|license|ssh|auth|account|subscription|"
    "master|shared|app|client)[_ -]?key|session[_-]?id|card[_-]?number|credit[_-]?card"
)
_AS_A_WORD = "pass|pwd|pw|auth|otp|pin|jwt|bearer|dsn|cvv|cvc|ssn|signature|creds|hmac"
_SECRET_NAME = re.compile(f"{_ANYWHERE}|(?<![a-z])(?:{_AS_A_WORD})(?![a-z])")
#: Such a name is about a secret, as in ``token_type``.
_ABOUT = re.compile(
    r"tokeni[sz]|\.py$|[_.-](?:count|limit|length|size|type|method|url|file|path|name|policy|stdin|"
    r"attempts|used|usage|ttl|expiry|expires|in|at|required|version)$"
)
_ERROR_NAME = re.compile(
    "Error|Exception|Warning|Invalid|Expired|Missing|Bad|Failed|Denied|Refused|Revoked|Not|Too"
)
#: What a sentence says of a secret, as in "token: expired".
_PROSE = re.compile(
    r"(?:none|null|true|false|no|not|the|this|is|was|has|must|cannot|missing|required|invalid|"
    r"expired|revoked|denied|failed|incorrect|unknown|empty|field|permission)[.,;:)]?",
    re.IGNORECASE,
)

_WORTH_A_LOOK = re.compile(r"[:=>,%]|[\s]-|--|(?i:bearer|basic) |eyJ|[kpt]_|xox|AKIA|ASIA|AIza")
_SOURCE_LINE = re.compile(r'^[ |]{2,40}File "[^\n]*\n[ |]{4}([^\n]{1,500})$', re.MULTILINE)
_NAMED = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{2,80})(?:
        (?P<tight>=(?![=>])|%3[Dd]|\\{0,3}["']\]?[ ]?[:=][ ]{0,4})
        |(?P<loose>[ \t]{0,8}(?:=>|:=|=(?!=)|:(?!//|:))[ \t]{0,8})
        |(?P<tag>>)
        |(?P<listed>\\{0,3}["'],[ ]?)
        |(?P<spaced>[ ]{1,4})
    )""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""[bu]?(\\{1,3}["']|["'])((?:(?!\1)(?:\\.|[^\n]))*)""")
_BRACKETED = re.compile(r"\[([^\]\n]*)|\{([^}\n]*)|\(([^)\n]*)")
_BARE = re.compile(r"""(?:[^\s&;,'"]|['"](?=\w)|[&;,](?![\w .-]{1,40}=|[\s'"]|$))+""")
_SCHEME_AND_WORD = re.compile(r"(?i:basic|bearer|token|negotiate|ntlm|bot) +[^\s'\",;]+")
_REST_OF_LINE = re.compile(r"""(?:="[^"\n]{0,500}"|[^\n'"])+""")
_COOKIES = re.compile(r"""(?:="[^"\s]{0,500}"|; (?=[\w.-]{1,80}=)|[^\s'"])+""")
_TO_SEMICOLON = re.compile(r"""[^;=\n'"{]{1,200}(?=;)""")
_IN_TAG = re.compile(r"[^<\n]{1,4096}(?=</)")
_ENCODED = re.compile(r"""(?:(?!%26)[^\s&'"])+""")

_AFTER_SCHEME = re.compile(r""":(?://|\\/\\/)((?:(?!:\\?/\\?/)[^\s"<>]){1,2048})""")
_WEB = re.compile(r"(?:https?|wss?)$", re.IGNORECASE)
_PORT = re.compile(r":\d{1,5}\\?[/?#]")
_SHAPES = re.compile(
    r"""(?<![\w-])(?:
        (?i:bearer)[ ](?![a-z]{1,19}\b(?![.~+/=-]\w))([\w.~+/=-]{8,})
        |Basic[ ](?![A-Z]?[a-z]+\b)([A-Za-z0-9+/]{8,}={0,2})
        |(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)
        |((?:[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|xox[abprs]-|AIza)[\w-]{12,})
        |((?:AKIA|ASIA)[A-Z0-9]{16})
    )
    |hooks\.slack\.com/services/([\w/]+)
    |/bot(\d{5,12}:[\w-]{30,})
    |PRIVATE[ ]KEY-----((?:[A-Za-z0-9+/=\s]|\\[rn]){16,})""",
    re.VERBOSE,
)
#: The options that take a password, for programs where their name does not say so.
_OPTIONS = {
    **dict.fromkeys(("mysql", "mysqldump", "mysqladmin", "mariadb", "sshpass", "login"), ("-p",)),
    **dict.fromkeys(("mongo", "mongosh", "mongodump", "mongorestore"), ("-p",)),
    "redis-cli": ("-a",),
    "curl": ("-u", "--user"),
}
_PROGRAM = re.compile(rf"""(?<![\w.-])({"|".join(_OPTIONS)})(?=[ '"])""")
_OPTION = re.compile(r"""(?<=[ '"])(--user|-[a-z])(?:['"], ?|[ =])?""")


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


@lru_cache(maxsize=4096)
def is_secret_name(name: str, extra: tuple[str, ...]) -> bool:
    words = _words(name)
    return bool(_SECRET_NAME.search(words)) or any(
        word in words or word in name.lower() for word in extra
    )


def is_measure(name: str) -> bool:
    """Whether a number under this name only counts secrets, or a language model's tokens."""
    return "tokens" in name.lower() or bool(_ABOUT.search(_words(name)))


def spans(text: str, extra: tuple[str, ...]) -> list[Span]:
    """They may overlap."""
    if not _WORTH_A_LOOK.search(text):
        return []
    found = [*_named(text, extra), *_in_urls(text), *_in_commands(text)]
    found += [match.span(match.lastindex or 0) for match in _SHAPES.finditer(text)]
    return [(start, end) for start, end in found if start < end]


def in_command(words: Sequence[object], extra: tuple[str, ...]) -> dict[int, int]:
    """For a command line as a list: the words with a secret, and where in each it starts."""
    found: dict[int, int] = {}
    options: tuple[str, ...] = ()
    for index, word in enumerate(words):
        if not isinstance(word, str) or len(word) > 200:
            continue
        if not word.startswith("-"):
            options = _OPTIONS.get(word.rpartition("/")[2], options)
        elif word in options or ("=" not in word and _names_a_secret(word, extra)):
            if index + 1 < len(words) and not str(words[index + 1]).startswith("--"):
                found[index + 1] = 0
        elif word[:2] in options:
            found[index] = 2
        elif "=" in word and _names_a_secret(word.partition("=")[0], extra):
            found[index] = word.index("=") + 1
    return found


def _names_a_secret(name: str, extra: tuple[str, ...]) -> bool:
    if name.startswith(("--no-", "--ask-")):
        return False
    if any(word in name.lower() for word in extra):
        return True
    return is_secret_name(name, extra) and not _ABOUT.search(_words(name))


def _named(text: str, extra: tuple[str, ...]) -> Iterator[Span]:
    code = [match.span(1) for match in _SOURCE_LINE.finditer(text)][::-1]
    done = 0
    for match in _NAMED.finditer(text):
        if match.start() < done or not _leads_to_a_secret(text, match, extra):
            continue
        while code and code[-1][1] < match.start():
            code.pop()
        start, end = _value(text, match)
        if start == match.end():  # It has no quotes.
            if code and code[-1][0] <= start and not _is_in_a_string(text[code[-1][0] : start]):
                continue  # In a traceback's line of code, it is an expression.
            if _is_ordinary(match, text[start:end]):
                continue
        done = end
        yield start, end


def _leads_to_a_secret(text: str, match: re.Match[str], extra: tuple[str, ...]) -> bool:
    name, at, kind = match["name"], match.start(), match.lastgroup
    if kind == "spaced" and not name.startswith("-"):
        return False
    before = text[max(at - 5, 0) : at]
    if kind == "tight" and before.endswith(("?", "&", "&amp;", "%")):
        own = name[2:] if before.endswith("%") else name
        if own.lower() in ("key", "sig", "appid", "ticket"):
            return True
        if own == "code":  # OAuth's is long, and a country's is not.
            return len(text[slice(*_value(text, match))]) >= 16
    if kind == "tag" and not before.endswith(("<", ":")):
        return False
    if kind == "listed" and not name.startswith("-") and not before.endswith(("('", '("', "(b'")):
        return False
    return _names_a_secret(name, extra)


def _value(text: str, match: re.Match[str]) -> Span:
    name, at, kind = match["name"].lower(), match.end(), match.lastgroup
    if quoted := _QUOTED.match(text, at):
        return quoted.span(2)
    if kind == "tag":
        patterns = [_IN_TAG]
    elif match[0].endswith(("%3D", "%3d")):
        patterns = [_ENCODED]
    elif kind == "loose" and name.endswith("authorization"):
        patterns = [_SCHEME_AND_WORD, _REST_OF_LINE]
    elif kind == "loose" and name.endswith("cookie"):
        patterns = [_COOKIES]
    elif kind == "tight" and text[match.start() - 1 : match.start()] == ";":
        patterns = [_TO_SEMICOLON, _BRACKETED, _BARE]
    else:
        patterns = [_SCHEME_AND_WORD, _BRACKETED, _BARE]
    for pattern in patterns:
        if found := pattern.match(text, at):
            if found.lastindex:
                return found.span(found.lastindex)
            return at, at + len(found[0].rstrip(")]}"))
    return at, at


def _is_in_a_string(line: str) -> bool:
    return bool(line.count('"') % 2 or line.count("'") % 2)


def _is_ordinary(match: re.Match[str], value: str) -> bool:
    name = match["name"]
    if match.lastgroup == "spaced":
        return value.startswith("-")
    if value in ("None", "null", "True", "true", "False", "false"):
        return True
    if value.rstrip(".").isdigit() and "tokens" in name.lower():
        return True
    if match.lastgroup != "loose":
        return False
    word = value.partition(" ")[0]
    if _ERROR_NAME.search(name):
        return word.rstrip(".,:").isalpha() or len(word) < 8
    return bool(_PROSE.fullmatch(word))


def _in_urls(text: str) -> Iterator[Span]:
    for match in _AFTER_SCHEME.finditer(text):
        rest, start = match[1], match.start(1)
        if "@" not in rest:
            continue
        scheme = text[max(match.start() - 8, 0) : match.start()]
        web = bool(_WEB.search(scheme))
        user = re.split("[:/?#]", rest, maxsplit=1)[0]
        after = rest[len(user) :]
        port = web and _PORT.match(after)
        if port or not after.startswith(":") or "@" not in after:
            # No password. On the web, and for Redis, a lone name is a token.
            user = user.rpartition("@")[0]
            if web or "redis" in scheme or not re.fullmatch("[a-z_.-]{0,15}", user):
                yield start, start + len(user)
        else:
            yield _password(rest, start, len(user), web)


def _password(rest: str, start: int, colon: int, web: bool) -> Span:
    """It may hold ``/`` and ``@`` unescaped; but a web address may have an ``@`` in its path."""
    first = rest.index("@", colon)
    end = first + re.split("[/?]" if web else r"\?\w{1,40}=", rest[first:], maxsplit=1)[0].rindex(
        "@"
    )
    if rest[colon + 1 : end] in ("", "x", "X", "x-oauth-basic"):
        return start, start + colon  # The name is the token.
    return start + colon + 1, start + end


def _in_commands(text: str) -> Iterator[Span]:
    done = 0
    for program in _PROGRAM.finditer(text):
        line = text[program.end() : program.end() + 500].partition("\n")[0]
        for option in _OPTION.finditer(line):
            at = program.end() + option.end()
            if option[1] in _OPTIONS[program[1]] and at > done:
                quoted = _QUOTED.match(text, at)
                if found := quoted or _BARE.match(text, at):
                    done = found.end()
                    if not found[0].lstrip("'\"").startswith("--"):
                        yield found.span(2 if quoted else 0)
                break
