"""JSON Lines, or one JSON list, as the rows of a table."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from trident_flows.history.importers.dialect import RowError
from trident_flows.history.importers.table import Layout, Row

_BETWEEN = re.compile(r"[\s,]*")


def looks_like_json(line: str) -> bool:
    return bool(re.match(r'\s*(\{\s*["}]|\[\s*([{\]]|$))', line))


def read_json(first: str, lines: Iterator[str], number: int, layout: Layout) -> Iterator[Row]:
    """`first` is the first line that holds anything, and `number` is its number."""
    if first.lstrip().startswith("["):
        objects = _from_list("".join(chain([first], lines)), number)
    else:
        numbered = enumerate(chain([first], lines), start=number)
        objects = ((n, _decode(line, n)) for n, line in numbered if line.strip(" \t\r\n\x1a"))
    for line, value in objects:
        if not isinstance(value, dict):
            raise RowError(line, "this is not a JSON object")
        named = {layout.column(key): item for key, item in value.items()}
        # A job that failed may have no peak, and writers of JSON leave such keys out.
        if missing := layout.lacks([*named, "peak_memory_bytes"]):
            raise RowError(line, f"this object lacks {', '.join(missing)}")
        yield line, {key: _cell(item) for key, item in named.items() if key in layout.known}


def _decode(text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(line, f"not valid JSON: {getattr(error, 'msg', error)}") from None


def _from_list(text: str, line: int) -> Iterator[tuple[int, Any]]:
    decoder, counted, position = json.JSONDecoder(), 0, text.index("[") + 1
    while True:
        gap = _BETWEEN.match(text, position)
        position = gap.end() if gap else position
        line, counted = line + text.count("\n", counted, position), position
        if text.startswith("]", position):
            if text[position + 1 :].strip():
                raise RowError(line, "there is more after the list")
            return
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise RowError(line, f"not valid JSON: {getattr(error, 'msg', error)}") from None
        yield line, value


def _cell(value: Any) -> str:
    if isinstance(value, float):
        # With twelve more zeros it cannot pass for thousands, nor for a spreadsheet's rounding.
        return re.sub(r"(\.\d+)", r"\g<1>000000000000", repr(value))
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)
