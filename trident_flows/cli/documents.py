"""Reads a YAML or JSON file of bounded size and depth, with aliases counted as written out."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trident_flows.history.importers.text import read_lines
from trident_flows.model.errors import InputFileError

MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES = 2**19, 32, 100_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"it has more than {MAX_VALUES:,} values, with its aliases written out"


class _RefusedError(Exception):
    pass


def read_document(path: Path) -> Any:
    text = ""
    for line in read_lines(path):
        if len(text := text + line) > MAX_CHARACTERS:
            raise InputFileError(f"{path} has more than {MAX_CHARACTERS:,} characters, the limit")
    text = text.replace("\xa0", " ")
    try:
        with suppress(json.JSONDecodeError):  # JSON may be indented with tabs; YAML may not.
            return _checked(json.loads(text, object_pairs_hook=_unique))
        return yaml.load(text, _Loader)
    except _RefusedError as error:
        raise InputFileError(f"{path}: {error}") from None
    except RecursionError:
        raise InputFileError(f"{path}: {_TOO_DEEP}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputFileError(f"{path}{line}: not valid YAML or JSON: {error.problem}") from None
    except Exception as error:  # PyYAML lets those of its constructors through, of any type.
        raise InputFileError(f"{path}: not valid YAML or JSON: {error}") from None


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise _RefusedError(f"the key {key!r} appears twice")
    return dict(pairs)


def _checked(root: Any) -> Any:
    """Level by level, over data or YAML's nodes. An alias inside itself counts as too deep."""
    level, total = [root], 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for each in level:
            below += _inside(each)
            if total + len(below) > MAX_VALUES:
                raise _RefusedError(_TOO_MANY)
        level, total = below, total + len(below)
    if level:
        raise _RefusedError(_TOO_DEEP)
    return root


def _inside(value: Any) -> list[Any]:
    if isinstance(value, yaml.MappingNode):
        return [node for pair in value.value for node in pair]
    value = value.value if isinstance(value, yaml.SequenceNode) else value
    return (
        list(value.values())
        if isinstance(value, dict)
        else value
        if isinstance(value, list)
        else []
    )


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: Any) -> Any:
        return super().construct_document(_checked(node))

    def compose_mapping_node(self, anchor: Any) -> Any:
        """Here, before a merge has brought in keys that may be overridden."""
        node = super().compose_mapping_node(anchor)
        plain = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        _unique([(key, None) for key in plain if key != "<<"])
        return node

    def fetch_flow_collection_start(self, kind: Any) -> None:
        """PyYAML's scanner slows with the square of the depth."""
        if self.flow_level >= MAX_DEPTH:
            raise _RefusedError(_TOO_DEEP)
        super().fetch_flow_collection_start(kind)
