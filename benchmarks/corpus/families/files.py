"""The standard library on bytes."""

import base64
import gzip
import hashlib
import io
import lzma
import os
import shutil
import zipfile
from pathlib import Path

INPUT = "text"
EDITS = {
    "checksum": ("hashlib.file_digest(file, 'sha256')", "hashlib.sha256(file.read())"),
    "compress_stream": ("compresslevel=1", "compresslevel=2"),
    "compress_whole": ("Path(path).read_bytes()", "Path(path).read_text().encode()"),
    "encode": ("base64.b64encode(data)", "data.hex().upper().encode()"),
    "archive": ("range(3)", "range(10)"),
    "squeeze_head": ("preset=1", "preset=9"),
}


def checksum(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compress_stream(path):
    with open(path, "rb") as file, gzip.open(os.devnull, "wb", compresslevel=1) as out:
        shutil.copyfileobj(file, out)


def compress_whole(path):
    return len(gzip.compress(Path(path).read_bytes(), 1))


def encode(path):
    data = Path(path).read_bytes()
    return len(base64.b64encode(data).decode())


def archive(path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        for copy in range(3):
            bundle.write(path, f"copy-{copy}")
    return buffer.tell()


def squeeze_head(path):
    with open(path, "rb") as file:
        return len(lzma.compress(file.read(2**20), preset=1))
