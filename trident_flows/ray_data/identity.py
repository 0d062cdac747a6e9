"""What a stage is called, and whether it is still the code that was learnt about."""

import hashlib
import inspect
import re
from collections.abc import Collection

from trident_flows.profiling.fingerprint import source_of
from trident_flows.ray_data.options import Udf


def short_name(rays: str, taken: Collection[str]) -> str:
    """`ReadRange->MapBatches(parse)` becomes `ReadRange->parse`."""
    name = unique = re.sub(r"(?:MapBatches|Map|FlatMap|Filter)\(([^()]+)\)", r"\1", rays)
    number = 1
    while unique in taken:
        number += 1
        unique = f"{name}#{number}"
    return unique


def code_of(udf: Udf, tuned: Collection[str] = ()) -> str:
    """Plain arguments of a constructor count too, since they may name another model."""
    code = udf.function
    functions = [code.__init__, code.__call__] if inspect.isclass(code) else [code]
    arguments = [
        (name, value)
        for name, value in udf.constructor_arguments.items()
        if isinstance(value, str | int | float) and name not in tuned
    ]
    parts = [source_of(each).fingerprint for each in functions], sorted(arguments)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
