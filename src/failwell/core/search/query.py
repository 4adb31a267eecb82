"""What somebody has typed into a search, and whether a run's texts fit it."""

import re
import unicodedata
from collections.abc import Iterator

from failwell.core.search.texts import Text, texts_in

LONGEST = 500


_TERM = re.compile(r"""[#(<]*(?:([\w.-]+) ?==? ?(?=[^\s=]))?("[^"]*"|'[^']*'(?![^\s,])|\S+)""")
_WORD = re.compile(r"[^\W_]+")
_UUID = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")
_ESCAPE = re.compile(r"\\(?:[nrt]|(['\\]))")
#: What is between two words in JSON, where a line break is a backslash and a letter.
_GAP = r"(?:[\W_]|(?<=\\)[bfnrt])+"
#: Where a long text was cut short, its last word may be the start of another.
_NOT_CUT = r"""(?!(?<=.{57})\.\.\.(?:['"]|$))"""
#: Between a name and its value. That may be an item of a list, or a model's primary key.
_GIVEN = r"""['"]?(?: ?= ?|: )(?:\[(?:[^\[\]]*, )?)?(?:<\w+ )?"""


def _fold(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


def _whole(words: str) -> str:
    """A pattern for these words, but not for the same within a longer word, number or address."""
    before, after = r"(?<![^\W_])", r"(?![^\W_])"
    if "@" in words[1:-1]:
        before, after = r"(?<![\w.+-])", r"(?![\w-]|\.\w)"
    start = before * words[0].isalnum() + r"(?<!\d\.)" * words[0].isdigit()
    end = after * words[-1].isalnum() + r"(?!\.\d)" * words[-1].isdigit()
    return start + _literal(words) + end + _NOT_CUT


def _named(name: str, value: str) -> str:
    text = _literal(value)
    bare = rf"{text}(?![\w@-]|\.\w){_NOT_CUT}"
    return rf"""(?<!\w){re.escape(name)}{_GIVEN}(?:'{text}'|"{text}"|{bare})"""


def _literal(words: str) -> str:
    return r"\s+".join(map(re.escape, words.split()))


def _loose(name: str, value: str) -> str:
    """A pattern for undecoded JSON, which finds all that the term's own would, and little else.

    It starts with a word, and only then looks behind it, since ``re`` finds those quickest.
    """
    if max(name + value) > "\uffff":
        return ""  # JSON spells such a character as a pair.
    words = _GAP.join(_WORD.findall(value))
    if name:
        start = _WORD.findall(name)
        return f"{_GAP.join(start)}(?:{_GAP}|.{{0,3}}[\\[<][^\\]]*?){words}(?![^\\W_])"
    first, gap, rest = words.partition(_GAP)
    return rf"{first}(?<!(?<!\\)[^\W_]{first}){gap}{rest}(?![^\W_])"


def _terms(text: str) -> Iterator[tuple[str, str]]:
    """Each one's name, if it has one, and its words."""
    for name, typed in _TERM.findall(text):
        quoted = len(typed) > 1 and typed[0] == typed[-1] and typed[0] in "'\""
        value = (typed[1:-1] if quoted else typed.rstrip(",.:;?!)>")).strip()
        if _WORD.search(value):
            yield name, value
        elif name:
            raise ValueError(
                f"The search gives {name!r} a value with no letter or digit. Hidden values cannot "
                "be searched; to find every run with that argument, give its name alone."
            )


class Query:
    """Each term must be in some text of the run. Raises ``ValueError`` for what is no search."""

    def __init__(self, typed: object) -> None:
        if isinstance(typed, bool | bytes | list | tuple | set | dict):
            raise ValueError(f"A search is text, such as 'order=137', not {type(typed).__name__}.")
        if len(text := str(typed)) > LONGEST:
            raise ValueError(f"A search has at most {LONGEST} characters. Use fewer words.")
        text = _fold(" ".join(text.split()))
        if not (terms := dict.fromkeys(_terms(text))):
            raise ValueError(
                "The search has no letter or digit. Give a word, or such as order=137."
            )
        self._quick = [re.compile(_loose(*term)).search for term in terms]
        self._exact = [
            re.compile(_named(name, value) if name else _whole(value), re.DOTALL).search
            for name, value in terms
        ]
        self._names_a_uuid = bool(re.search("[0-9a-f]{8}", text))

    def found_in(self, cuttings: str) -> list[Text]:
        """The texts that fit a term. None of them, unless every term is met."""
        raw = cuttings
        if "\\u" in raw:
            key, _, pieces = raw.rpartition("\n")
            raw = f"{key}\n" + pieces.encode(errors="replace").decode(
                "raw_unicode_escape", "replace"
            )
        raw = _fold(raw)
        for search in self._quick:
            if not search(raw):
                return []
        texts = [(one, self._plain(one)) for one in texts_in(cuttings)]
        found: list[Text] = []
        for search in self._exact:
            if not (own := [one for one, plain in texts if search(plain)]):
                return []
            found += own
        return list(dict.fromkeys(found))

    def _plain(self, one: Text) -> str:
        text = one.text
        if "\\" in text and one.kind in ("arguments", "stamps"):
            text = _ESCAPE.sub(lambda escape: escape[1] or " ", text)
        # Order 1234 is not every id that has those digits between two hyphens.
        return _fold(text) if self._names_a_uuid or "-" not in text else _UUID.sub("", _fold(text))
