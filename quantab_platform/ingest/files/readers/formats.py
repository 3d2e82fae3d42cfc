"""Choosing a reader by what a file holds, whatever it is called."""

from quantab_platform.errors import InputError
from quantab_platform.ingest.files.input_file import InputFile
from quantab_platform.ingest.files.layout import Wanted
from quantab_platform.ingest.files.readers import delimited, documents, parquet, workbook
from quantab_platform.ingest.files.readers.table import Table
from quantab_platform.ingest.files.workspace import Workspace

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ARCHIVES = {b"BZh91AY": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_START_LENGTH = 10_000


def read_table(space: Workspace, source: InputFile, wanted: Wanted) -> Table:
    if source.head.startswith(b"PAR1"):
        return parquet.read(space, source, wanted)
    if source.head.startswith(_WORKBOOKS):
        return workbook.read(space, source, wanted)
    for magic, tool in _ARCHIVES.items():
        if source.head.startswith(magic):
            raise InputError(
                f"{source.name} is packed with {tool}. Pipe it in: {tool} -dc FILE | quantab ... -"
            )
    encoding = wanted.options.encoding or source.encoding()
    with source.text(encoding) as stream:
        start = stream.read(_START_LENGTH)
    if documents.is_json(source, start):
        return documents.read(space, source, wanted, encoding, start)
    return delimited.read(space, source, wanted, encoding)
