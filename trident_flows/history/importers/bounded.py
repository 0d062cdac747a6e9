"""Opens a file, gzipped or not, and refuses one that is too large or expands too far."""

import gzip
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trident_flows.model.errors import InputFileError

MAX_BYTES = 8 * 2**30
# Real records expand up to about 100 times, where each repeats its code. Repetition gives 1,000.
MAX_EXPANSION = 250
# Up to this size, any expansion is allowed.
FREE_BYTES = 16 * 2**20
_BUFFER_BYTES = 2**18


class _Counted(io.RawIOBase):
    def __init__(self, source: Any, check: Callable[[int], None]) -> None:
        self._source, self._check, self.count = source, check, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._source.readinto(buffer)
        self.count += size
        self._check(self.count)
        return size


@contextmanager
def open_bounded(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    with open(path, "rb") as file:
        _check_size(path, os.fstat(file.fileno()).st_size)
        is_packed = file.peek(2)[:2] == b"\x1f\x8b"
        if is_packed and file.seekable():
            # Unpacking is a hundred times as fast as parsing, so a refusal need not wait for that.
            trial = _reader(path, file, is_packed)
            while trial.read(_BUFFER_BYTES):
                pass
            file.seek(0)
        yield _reader(path, file, is_packed)


def _reader(path: Path, file: Any, is_packed: bool) -> "io.BufferedReader[Any]":
    raw = _Counted(file, lambda count: _check_size(path, count))

    def check(count: int) -> None:
        _check_size(path, count)
        if count > max(FREE_BYTES, MAX_EXPANSION * raw.count):
            raise InputFileError(
                f"{path} expands more than {MAX_EXPANSION} times, the limit for gzip; if it is "
                "what you mean to read, unpack it first"
            )

    unpacked = _Counted(gzip.GzipFile(fileobj=raw), check) if is_packed else raw
    return io.BufferedReader(unpacked, _BUFFER_BYTES)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputFileError(f"{path} holds more than {MAX_BYTES >> 30} GiB, the limit; split it")
