"""Text: how counts, shapes and lists are spelt, and how names and files are made safe to read."""

import difflib
from collections.abc import Collection, Iterable


def count(number: int, noun: str) -> str:
    """For example "1 layer" or "1,024 layers"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def spell_shape(shape: Iterable[int | None]) -> str:
    """For example "?x3x224x224", in which "?" is an open dimension."""
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def some(items: Iterable[object], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def suggestion(word: str, known: Collection[str], otherwise: str | None = None) -> str:
    """What to say of a word that is not among the known ones."""
    close = difflib.get_close_matches(word, known, 1)
    return f"did you mean {close[0]}?" if close else otherwise or f"use one of {', '.join(sorted(known))}"


class UniqueNames:
    """Hands out each name once; a repeat gets "#2", "#3" and so on."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def claim(self, name: str) -> str:
        candidate = name
        while candidate in self._uses:
            self._uses[name] += 1
            candidate = f"{name}#{self._uses[name]}"
        self._uses[candidate] = 1
        return candidate


def printable(text: str) -> str:
    """With control characters escaped, so that a name from a model cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )


def decode(content: bytes) -> str:
    """Text as Windows and spreadsheets save it too."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
