"""Counting what is read from local files."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

from xla_dcp.stores.local import LocalStore


@contextmanager
def data_reads():
    """Yields a list of (file, offset, length), one for each read of a data file."""
    reads, real = [], LocalStore.read_into

    def read_into(store, name, offset, out):
        if name != ".metadata":
            reads.append((name, offset, out.nbytes))
        real(store, name, offset, out)

    with mock.patch.object(LocalStore, "read_into", read_into):
        yield reads


def total(reads):
    return sum(length for _, _, length in reads)


def assert_no_byte_twice(reads):
    ordered = sorted(reads)
    for (name, offset, length), (other, start, _) in pairwise(ordered):
        assert name != other or offset + length <= start
