"""Carries calls into a worker, and results and exceptions out, as faithfully as pickling allows."""

import pickle
import traceback
from contextlib import suppress
from typing import Any

import cloudpickle

from trident_flows.model.errors import TridentError
from trident_flows.profiling.channel import Payload

# A smaller array is cheaper to copy into the pickle than to send by itself.
_OWN_BUFFER_BYTES = 2**16


class WorkerTraceback(Exception):
    """Set as an exception's cause, to show where in the worker it was raised."""


class NoWorkerError(TridentError):
    """No worker could take the call, so the task's function has not run."""


def pack(value: object) -> Payload:
    """Large arrays are referred to, not copied, so sending one does not double a peak."""
    buffers = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _OWN_BUFFER_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    return [cloudpickle.dumps(value, protocol=5, buffer_callback=keep_inside), *buffers]


def unpack(payload: Payload) -> Any:
    return pickle.loads(payload[0], buffers=payload[1:])


def load_call(payload: Payload) -> Any:
    try:
        return unpack(payload)
    except MemoryError:
        raise
    except Exception as error:
        raise NoWorkerError(f"a worker could not load it ({error!r})") from error


def dump_result(result: object, task: str) -> Payload:
    try:
        return pack(result)
    except MemoryError:
        raise
    except Exception as error:
        raise TridentError(
            f"{task} finished, but its result cannot leave its process: {error}. Return "
            "something that can be pickled, or run the task unsized, in its caller's process."
        ) from error


def dump_error(error: BaseException) -> Payload:
    text = "".join(traceback.format_exception(error))
    cause = error.__cause__ and _portable(error.__cause__)
    return pack((_portable(error), cause, text))


def load_error(payload: Payload) -> BaseException:
    dumped, dumped_cause, text = unpack(payload)
    try:
        error = last = pickle.loads(dumped)
        if dumped_cause:
            last = error.__cause__ = pickle.loads(dumped_cause)
    except Exception:  # Its class cannot be imported here.
        error = last = RuntimeError(text.strip().rpartition("\n")[2])
    last.__cause__ = WorkerTraceback(f"\n{text}")
    assert isinstance(error, BaseException)
    return error


def _portable(error: BaseException) -> bytes:
    # Pickle calls an exception's class with its `args`, which suits few custom constructors.
    for candidate in (error, _Rebuilt(error)):
        with suppress(Exception):
            dumped = bytes(cloudpickle.dumps(candidate))
            copy = pickle.loads(dumped)
            if candidate is not error or (type(copy) is type(error) and str(copy) == str(error)):
                return dumped
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))


class _Rebuilt:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        arguments = tuple(value if can_pickle(value) else repr(value) for value in error.args)
        state = {name: value for name, value in vars(error).items() if can_pickle(value)}
        return _rebuild, (type(error), arguments, state)


def _rebuild(
    kind: type[BaseException], arguments: tuple[Any, ...], state: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind, *arguments)
    error.args = arguments
    vars(error).update(state)
    return error


def can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
