"""A file or standard input as plain bytes on disk, with its fingerprint and encoding."""

import gzip
import hashlib
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TextIO

import charset_normalizer

from quantab_platform.domain.text import printable
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.workspace import first_line

MAX_LINE_LENGTH = 1_000_000
_BLOCK_BYTES = 1 << 18
# A few accented names cannot tell Windows code pages apart, so the others need --encoding.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


@dataclass(frozen=True)
class InputFile:
    """`lines` leaves out empty ones at the end. `sample` is the first block that is not plain ASCII."""

    name: str
    path: Path
    digest: str
    lines: int
    head: bytes
    sample: bytes

    def encoding(self) -> str:
        matches = charset_normalizer.from_bytes(self.sample, cp_isolation=_ENCODINGS, threshold=1)
        names = [match.encoding for match in matches]
        if not names:
            raise InputError(
                f"{self.name} is not text in UTF-8, UTF-16 or Windows-1252. "
                "Name its encoding, as in --encoding shift_jis, or save it as UTF-8."
            )
        # Matches are ranked as prose, which can put "âˆ’2" above "−2". Valid UTF-8 is no accident.
        return "utf_8" if names[0] == "cp1252" and "utf_8" in names else names[0]

    @contextmanager
    def text(self, encoding: str) -> Iterator[TextIO]:
        """Bytes that the encoding cannot read become lone surrogates, and so reject only their own row."""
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


def open_source(given: str | Path, folder: Path) -> InputFile:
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
            raise InputError(
                f"{name} is a truncated or damaged gzip file ({first_line(error)}). "
                "Nothing of it was stored. Copy or export it again."
            ) from None
    return _scan(name, path)


def _copy(file: IO[bytes] | gzip.GzipFile, path: Path) -> Path:
    with path.open("wb") as copy:
        shutil.copyfileobj(file, copy, _BLOCK_BYTES)
    return path


def _scan(name: str, path: Path) -> InputFile:
    digest, newlines, head, sample, last = hashlib.sha256(), 0, b"", b"", b""
    with path.open("rb") as file:
        while block := _whole_characters(file):
            digest.update(block)
            newlines += block.count(b"\n")
            head, last = head or block, block
            if not sample and not block.isascii():
                sample = block
    if not head.strip(b" \t\r\n\xef\xbb\xbf") and head is last:
        raise InputError(f"{name} is empty. Check the step that was meant to write it.")
    trailing = last[len(last.rstrip(b"\r\n")) :].count(b"\n")
    return InputFile(name, path, digest.hexdigest(), newlines - trailing + 1, head, sample or head)


def _whole_characters(file: IO[bytes]) -> bytes:
    """The next block, lengthened by a few bytes if it would end inside a character."""
    block = file.read(_BLOCK_BYTES)
    for _ in range(1_000):
        if block[-2:].isascii() or not (more := file.read(2)):
            break
        block += more
    return block
