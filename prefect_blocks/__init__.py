"""Trident for Prefect. The names exported here are the public API."""

try:
    import prefect  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "prefect":
        raise
    raise ModuleNotFoundError(
        "prefect_blocks needs Prefect: install Trident with its 'prefect' extra", name="prefect"
    ) from None

from prefect_blocks.runner import TridentTaskRunner

__all__ = ["TridentTaskRunner"]
