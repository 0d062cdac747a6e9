"""Prints rows as a table for people, or as JSON or CSV for programs."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trident_flows.model.records import has_control_characters

Row = Mapping[str, Any]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


class Column(NamedTuple):
    """How a key of a row appears in a table. JSON and CSV carry every key, unformatted."""

    title: str
    key: str
    show: Callable[[Any], str] = str


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_rows(
    rows: Iterable[Row],
    keys: Sequence[str],
    columns: Sequence[Column],
    form: Format,
    empty: str = "",
) -> None:
    if form is Format.JSON:
        # One row at a time, so that a long history needs no more memory than a short one.
        opening = "["
        for row in rows:
            sys.stdout.write(f"{opening}\n{json.dumps(row)}")
            opening = ","
        print("[]" if opening == "[" else "\n]")
    elif form is Format.CSV:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(keys)
        writer.writerows([_csv_cell(row[key]) for key in keys] for row in rows)
    else:
        _print_table(list(rows), columns, empty)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say(text: str = "", style: str = "") -> None:
    """Print `text` as it is: neither markup nor terminal codes in it have any effect."""
    Console(soft_wrap=True).print(_plain(text, style))


def _plain(text: str, style: str = "") -> Text:
    return Text("".join("?" if has_control_characters(c) else c for c in text), style)


def _print_table(rows: list[Row], columns: Sequence[Column], empty: str) -> None:
    if not rows:
        say(empty)
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        is_text = column.show is str
        table.add_column(column.title, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_plain("-" if row[c.key] is None else c.show(row[c.key])) for c in columns))
    # A pipe has no width to fit.
    Console(width=None if sys.stdout.isatty() else 2000).print(table)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        value = "; ".join(value)
    # A spreadsheet would run it as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value
