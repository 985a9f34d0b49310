"""Numbers saved as text: CSV with any separator, or one number a line."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bndiag.errors import BndiagError
from bndiag.numerics.formats import Array
from bndiag.support.wording import decode

_NUMBER = re.compile(
    r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|inf|infinity)(\(ind\))?", re.IGNORECASE | re.ASCII
)
_DIGITS = re.compile(r"[-+]?(\d*)\.?(\d*)(?:[eE]([-+]?\d+))?")
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error, such as #DIV/0!
_SAMPLED_FIELDS = 2000
_SAMPLED_LINES = 20
"""The separator is judged by the last lines, which are past any header."""
_LEAST_EXPONENT, _LARGEST_EXPONENT = -300, 150
"""Within them, a step's power of ten is a float, and its square does not overflow."""


class TextArray(NamedTuple):
    """The `values` are in reading order. `error` is the typical one that writing them as text made."""

    values: Array
    error: float
    row_lengths: tuple[int, ...]


def read_text_array(path: Path) -> TextArray:
    every = enumerate(decode(path.read_bytes()).splitlines(), 1)
    lines = [(number, line) for number, line in every if line.strip(' \t,;|"\x1a') and not _COMMENT.match(line)]
    separator = _separator([line for _, line in lines[-_SAMPLED_LINES:]])
    try:
        rows = _without_labels([(number, _fields(line, separator)) for number, line in lines])
    except csv.Error as error:
        raise BndiagError(f"{path}: cannot be read as a table ({error}); save the values without quotes") from error
    start = next((index for index, (_, row) in enumerate(rows) if _is_data(row)), None)
    if start is None:
        raise BndiagError(f"{path}: holds no row of numbers alone; save the values without labels")
    fields, rows = [], _without_numbering(rows[start:])
    for number, row in rows:
        if bad := [field for field in row if not _NUMBER.fullmatch(field)]:
            raise BndiagError(f"{path}, line {number}: {bad[0][:30]!r} is not a number; save the values alone")
        fields += [field.replace(",", ".").lower().removesuffix("(ind)") for field in row]
    return TextArray(np.array(fields, np.float64), _rounding_error(fields), tuple(len(row) for _, row in rows))


def _separator(lines: list[str]) -> str | None:
    """None stands for white space. Beside another separator, or alone in each row, a comma is a decimal one."""
    text = "\n".join(lines)
    if found := next((mark for mark in ";|\t" if mark in text), None):
        return found
    decimal_commas = (
        "." not in text and all(_NUMBER.fullmatch(field) for field in lines[-1].split()) if lines else False
    )
    return "," if "," in text and not decimal_commas else None


def _fields(line: str, separator: str | None) -> list[str]:
    parts = next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))
    fields = [part.strip().strip("[]").replace("\N{MINUS SIGN}", "-") for part in parts]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _is_data(row: list[str]) -> bool:
    """Also with one bad cell, which must be refused rather than take its row for a header."""
    numbers = [field for field in row if _NUMBER.fullmatch(field)]
    return len(numbers) == len(row) or (2 * len(numbers) >= len(row) and not all(map(str.isdigit, numbers)))


def _without_labels(rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """Drops a first or last column that holds no number in any row."""
    for end, kept in ((0, slice(1, None)), (-1, slice(-1))):
        wide = [row for _, row in rows if len(row) > 1]
        if len(wide) > 1 and not any(re.match(r"[-+(]?[.,]?\d|nan$|[-+]?inf", row[end], re.IGNORECASE) for row in wide):
            rows = [(number, row[kept] if len(row) > 1 else row) for number, row in rows]
    return rows


def _without_numbering(rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """Drops the 0, 1, 2, ... that pandas writes above and beside the values."""

    def counts(fields: list[str]) -> bool:
        return fields == [str(index) for index in range(len(fields))]

    rest_are_floats = any(not field.isdigit() for _, row in rows[1:3] for field in row)
    if rest_are_floats and len(rows[0][1]) > 1 and counts(rows[0][1]):
        rows = rows[1:]
    if len(rows) > 1 and all(len(row) > 1 for _, row in rows) and counts([row[0] for _, row in rows]):
        rows = [(number, row[1:]) for number, row in rows]
    return rows


def _rounding_error(fields: list[str]) -> float:
    """The RMS error, whether a fixed number of decimals or of significant digits was written.

    Trailing zeros are often left out, so the longest number shows how many digits there are.
    """
    places = []  # of the first and of the last digit
    for field in fields[:: max(1, len(fields) // _SAMPLED_FIELDS)]:
        match = _DIGITS.fullmatch(field)
        if match and (digits := (match[1] + match[2]).lstrip("0")):
            last = max(_LEAST_EXPONENT, min(int(match[3] or 0), _LARGEST_EXPONENT)) - len(match[2])
            places.append((last + len(digits), last))
    if not places:
        return 0.0
    significant, finest = max(first - last for first, last in places), min(last for _, last in places)
    steps = [10.0 ** min(max(first - significant, finest), _LARGEST_EXPONENT) for first, _ in places]
    return math.sqrt(float(np.mean(np.square(steps))) / 12)  # the variance of a uniform error is step^2 / 12
