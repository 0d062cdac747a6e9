"""Our hooks run inside Airflow's own processes, where a fault may cost no more than a warning."""

from collections.abc import Iterator
from contextlib import contextmanager

from trident_flows.model.errors import TridentError, warn_once


@contextmanager
def harmless(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, TridentError) else repr(error)
        warn_once(f"{consequence}-{type(error).__name__}", f"{consequence}: {cause}")
