"""A file or standard input as plain bytes on disk, with its fingerprint and encoding."""

import gzip
import hashlib
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TextIO

import chardet
import numpy as np

from quantab_platform.domain.text import printable
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.workspace import first_line

MAX_LINE_LENGTH = 1_000_000
_BLOCK_BYTES = 1 << 18
_LEAD_IN_BYTES = 1_024
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
# A few accented names cannot tell Windows code pages apart, so the others need --encoding.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@dataclass(frozen=True)
class InputFile:
    """A file's bytes on disk, and what one pass over them found.

    `lines` leaves out empty ones at the end. `sample` is the part where plain ASCII ends, if it does.
    """

    name: str
    path: Path
    digest: str
    lines: int
    head: bytes
    sample: bytes

    def encoding(self) -> str:
        found = chardet.detect(
            self.sample,
            max_bytes=_BLOCK_BYTES,
            include_encodings=_ENCODINGS,
            no_match_encoding=None,
            compat_names=False,
        )
        if found["encoding"] is None:
            raise InputError(
                f"{self.name} is not text in UTF-8, UTF-16 or Windows-1252. "
                "Name its encoding, as in --encoding shift_jis, or save it as UTF-8."
            )
        return found["encoding"]

    @contextmanager
    def text(self, encoding: str) -> Iterator[TextIO]:
        """The file as text. Unreadable bytes become lone surrogates, and so reject only their own row."""
        try:
            with self.path.open(encoding=encoding, errors="surrogateescape", newline="") as stream:
                if stream.read(1) != "\ufeff":
                    stream.seek(0)
                yield stream
        except UnicodeError as error:
            raise InputError(
                f"{self.name} is cut short, or is not {encoding} ({first_line(error)}). "
                "Export it again, or name its encoding with --encoding."
            ) from None

    def read_lines(self, stream: TextIO) -> Iterator[str]:
        for line in iter(partial(stream.readline, MAX_LINE_LENGTH), ""):
            if len(line) == MAX_LINE_LENGTH:
                raise InputError(
                    f"{self.name} has a line of {MAX_LINE_LENGTH:,} characters or more. "
                    "Put each row on a line of its own."
                )
            yield line


def display_name(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else printable(path)


def require_file(path: str | Path) -> None:
    try:
        missing = str(path) != "-" and not Path(path).exists()
    except OSError:
        missing = True
    if missing:
        raise InputError(
            f"There is no file {display_name(path)}. Check the path, or give - for standard input."
        )
    if str(path) != "-" and Path(path).is_dir():
        raise InputError(
            f"{display_name(path)} is a folder. Name its files, as in {printable(Path(path, '*'))}."
        )


def open_input(given: str | Path, folder: Path) -> InputFile:
    """Copy a pipe and unpack gzip into the folder. A plain file is read where it is."""
    require_file(given)
    name, path = display_name(given), Path(given)
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if str(given) == "-" else stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"Cannot open {name}: {error.strerror}. Check its permissions.") from None
        # Only a regular file can be read twice, and DuckDB cannot be given a path with odd bytes.
        if str(given) == "-" or not path.is_file() or "\\" in printable(path.absolute()):
            path = _copy(file, folder / "copy")
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    if packed:
        try:
            with gzip.open(path) as unpacked:
                path = _copy(unpacked, folder / "unpacked")
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise damaged(name, "gzip", error) from None
    return _scan(name, path)


def damaged(name: str, format: str, error: Exception) -> InputError:
    return InputError(
        f"{name} is a truncated or damaged {format} file ({first_line(error)}). "
        "Nothing of it was stored. Copy or export it again."
    )


def _copy(file: IO[bytes] | gzip.GzipFile, path: Path) -> Path:
    with path.open("wb") as copy:
        shutil.copyfileobj(file, copy, _BLOCK_BYTES)
    return path


def _scan(name: str, path: Path) -> InputFile:
    digest, newlines, head, last, start = hashlib.sha256(), 0, b"", b"", None
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            newlines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            head, last = head or block, block
            if start is None and not block.isascii() and (odd := _NOT_ASCII.search(block)):
                start = file.tell() - len(block) + odd.start()
        # A lead-in of even length keeps the pairs of UTF-16 whole. That can also be all ASCII and NUL bytes.
        file.seek(max((start or 0) // 2 * 2 - _LEAD_IN_BYTES, 0))
        sample = file.read(_BLOCK_BYTES) if start is not None or b"\0" in head else b""
    if not head.strip(b" \t\r\n\xef\xbb\xbf") and head is last:
        raise InputError(f"{name} is empty. Check the step that was meant to write it.")
    trailing = last[len(last.rstrip(b"\r\n")) :].count(b"\n")
    return InputFile(name, path, digest.hexdigest(), newlines - trailing + 1, head, sample)
