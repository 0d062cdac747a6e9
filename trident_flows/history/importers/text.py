"""Opens a user's text file, whatever its compression and encoding."""

import codecs
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from trident_flows.history.importers.bounded import open_bounded
from trident_flows.model.errors import InputFileError

MAX_LINE_CHARACTERS = 2**22
# More in a row than a spreadsheet has.
MAX_BLANK_LINES = 2**20
_PIECE_CHARACTERS = 2**16


def read_lines(path: Path) -> Iterator[str]:
    """Lines with their endings. Any trouble is an `InputFileError` that names the file.

    A JSON list is often all one line, so its lines may come in pieces.
    """
    try:
        with open_bounded(path) as stream:
            start = stream.peek(512)[:512]
            encoding = _encoding(path, start)
            errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
            is_list = re.match(r"\s*\[\s*\{", start.decode(encoding, "ignore"))
            text = io.TextIOWrapper(stream, encoding, errors, newline="")
            number = filled = 0
            while line := text.readline(_PIECE_CHARACTERS if is_list else MAX_LINE_CHARACTERS):
                number += 1
                if len(line) >= MAX_LINE_CHARACTERS:
                    limit = f"{MAX_LINE_CHARACTERS:,} characters"
                    raise InputFileError(f"{path}, line {number}: longer than {limit}")
                if not line.isspace():
                    filled = number
                elif number - filled > MAX_BLANK_LINES:
                    raise InputFileError(
                        f"{path} has over {MAX_BLANK_LINES:,} blank lines in a row"
                    )
                yield line if line.isascii() else _mended(line)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputFileError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _encoding(path: Path, start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputFileError(f"{path} is a workbook or an archive; save it as text, such as CSV")
    if b"\0" in start:
        if len(start) >= 4 and start[1] == start[3] == 0 and start[0] and start[2]:
            return "utf-16-le"
        raise InputFileError(f"{path} is not a text file")
    return "utf-8-sig"


def _mended(line: str) -> str:
    """A line that is not UTF-8 is taken to come from Windows."""
    raw = line.encode(errors="surrogateescape")
    try:
        return raw.decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")
