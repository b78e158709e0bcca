"""Taking checkpoints apart, and putting them together again with valid checksums."""

import io
import json
import pickle
import struct
import time
import tracemalloc
import zipfile
import zlib
from contextlib import contextmanager

import numpy as np
import pytest

from xla_dcp import CorruptCheckpointError
from xla_dcp.format.chunks import checksum
from xla_dcp.format.footer import FOOTER_BYTES, MAGIC, parse_footer, seal

_SECONDS, _BYTES = 10, 64 << 20


@contextmanager
def refused(message, kind=CorruptCheckpointError):
    """The block raises that error, soon, and without Python or numpy allocating much."""
    began = time.thread_time()
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < _BYTES
    finally:
        tracemalloc.stop()
    assert time.thread_time() - began < _SECONDS


class Index:
    """The `.metadata` of one of our checkpoints, as parts to edit."""

    def __init__(self, data):
        sections = parse_footer(data, len(data), "")
        self.stock, tables, header = (data[at : at + length] for at, length, _ in sections)
        self.tables = bytearray(tables)
        self.header = json.loads(zlib.decompress(header))

    def entry(self, key):
        return next(entry for entry in self.header["entries"] if entry["key"] == key)

    def place(self, key):
        return self.header["grids"][self.entry(key)["grid"]]

    def grid(self, key):
        """Rows of starts, sizes, block, head and tail."""
        at, rows, dimensions = self.place(key)
        return np.ndarray((rows, 2 * dimensions + 3), "<i8", self.tables, at)

    def offsets(self, key):
        return np.ndarray(self.place(key)[1], "<i8", self.tables, self.entry(key).get("at", 0))

    def files(self, key):
        rows = self.place(key)[1]
        return np.ndarray(rows, "<u4", self.tables, self.entry(key).get("at", 0) + 8 * rows)

    def sealed(self, header=None):
        header = zlib.compress(json.dumps(self.header).encode()) if header is None else header
        return b"".join(seal([self.stock], [self.tables], header))


def with_footer_field(data, position, change):
    """The fields are three lengths, three checksums and the version."""
    fields = list(struct.unpack("<7Q", data[-FOOTER_BYTES:-16]))
    fields[position] = change(fields[position])
    packed = struct.pack("<7Q", *fields)
    return data[:-FOOTER_BYTES] + packed + struct.pack("<Q", checksum(packed)) + MAGIC


def members_of(record):
    with zipfile.ZipFile(io.BytesIO(record)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def record_of(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(record := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data, compression)
    return record.getvalue()


def pickle_record(opcodes):
    return record_of({"data.pkl": pickle.PROTO + b"\x04" + opcodes + pickle.STOP})
