"""Finds the table in a delimited file as people really save them."""

import csv
import difflib
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from trident_flows.history.importers.text import MAX_LINE_CHARACTERS, read_lines
from trident_flows.model.errors import InputFileError

SEPARATORS = ",;\t|"
# Titles and notes may stand above the header.
HEADER_WITHIN_LINES = 50

Row = tuple[int, dict[str, str]]


def read_table(path: Path, known: Collection[str], required: Collection[str]) -> Iterator[Row]:
    """Each data row's line number, and its cells under the `known` columns."""
    lines = read_lines(path)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    start, separator, header = _find_header(path, top, known, required)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(
        chain(top[start + 1 :], lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    wanted = [(index, name) for index, name in enumerate(header) if name in known]
    width = max(index for index, name in enumerate(header) if name) + 1
    number = start + 2
    try:
        for cells in reader:
            if _is_data(cells, header, known):
                if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells, but the header has {width}")
                yield number, {name: cells[index].strip() for index, name in wanted}
            number = start + 2 + reader.line_num
    except csv.Error as error:
        raise InputFileError(f"{path}, line {number}: {error}") from None


def _is_data(cells: list[str], header: list[str], known: Collection[str]) -> bool:
    filled = [cell for cell in cells if cell.strip(" \t\xa0\x1a")]
    if not filled or (len(cells) < len(header) / 2 and cells[0].startswith("#")):
        return False
    # Files joined end to end repeat their header.
    return _column(cells[0], known) != header[0] or [_column(c, known) for c in cells] != header


def _column(cell: str, known: Collection[str]) -> str:
    letters = re.sub(r"[\W_]+", "", cell.casefold())
    return next((name for name in known if name.replace("_", "") == letters), cell.strip())


def _find_header(
    path: Path, top: list[str], known: Collection[str], required: Collection[str]
) -> tuple[int, str, list[str]]:
    candidates = []
    for index, line in enumerate(top):
        for separator in SEPARATORS if len(line) < 50_000 and "\0" not in line else "":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            candidates.append((index, separator, [_column(cell, known) for cell in cells]))
    if not any(line.strip() for line in top):
        raise InputFileError(f"{path} is empty")
    index, separator, header = max(
        candidates, key=lambda each: len(set(known).intersection(each[2])), default=(0, ",", [])
    )
    if missing := [name for name in required if name not in header]:
        close = difflib.get_close_matches(missing[0], [c for c in header if c not in known], n=1)
        hint = f" Is {close[0]!r} meant to be {missing[0]!r}?" if close else ""
        raise InputFileError(
            f"{path}, line {index + 1}: the header lacks {', '.join(missing)}. "
            f"The required columns are {', '.join(required)}.{hint}"
        )
    if twice := [name for name in known if header.count(name) > 1]:
        raise InputFileError(f"{path}, line {index + 1}: two columns are named {twice[0]}")
    return index, separator, header
