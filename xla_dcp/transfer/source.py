"""Byte ranges of a checkpoint's files, verified."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from xla_dcp.errors import CorruptCheckpointError, name_some
from xla_dcp.format.chunks import File, checksum
from xla_dcp.geometry.ranges import Run
from xla_dcp.stores.base import MissingBytesError, RangeReader
from xla_dcp.transfer.parts import Extent

_LOG = logging.getLogger("xla_dcp")


class Damage(NamedTuple):
    fault: str
    keys: list[str]
    is_missing: bool = False


class ByteSource:
    """All data goes through `fetch`, from any thread."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files

    def open(self, file: int, start: int, stop: int) -> RangeReader:
        store, name, _ = self._files[file]
        return store.open_range(name, start, stop)

    def fetch(self, run: Run[Extent], out: memoryview, *, is_filled: bool = False) -> Damage | None:
        """Fill `out` with the run's bytes, or say what is wrong with them.

        `is_filled` says that a stream or another rank has made the first try.
        """
        store, name, _ = self._files[run.file]
        # A faulty transfer looks like damage, but not twice.
        for is_repeat in (False, True):
            try:
                if is_repeat or not is_filled:
                    store.read_into(name, run.start, out)
            except MissingBytesError as error:
                return Damage(str(error), [extent.key for extent in run.members], is_missing=True)
            keys = [key for key, _ in bad_blocks(run, out)]
            if not keys:
                if is_repeat:
                    _LOG.warning("%s failed its checksum, and was read again", store.where(name))
                return None
        return Damage(f"{store.where(name)} fails its checksum", list(dict.fromkeys(keys)))

    def read(self, run: Run[Extent], out: memoryview, *, is_filled: bool = False) -> None:
        """Like `fetch`, but damage is an error."""
        if (damage := self.fetch(run, out, is_filled=is_filled)) is None:
            return
        if damage.is_missing:
            raise CorruptCheckpointError(f"{damage.fault}; it holds {name_some(damage.keys[:1])}")
        raise CorruptCheckpointError(f"{damage.keys[0]!r} is damaged: {damage.fault}")


def bad_blocks(run: Run[Extent], data: memoryview) -> Iterator[tuple[str, tuple[int, int]]]:
    """The key of each block that fails its checksum, and where it lies in the run's `data`."""
    sound = set()  # With layout rules, many tensors may be cut from one block.
    for key, chunks, part, record, _ in run.members:
        if (sums := chunks.checksums) is not None:
            edges = (record - run.start + edge for edge in part.edges)
            for number, (low, high) in enumerate(pairwise(edges), part.first_checksum):
                if (block := (low, high, sums.item(number))) not in sound:
                    if checksum(data[low:high]) == block[2]:
                        sound.add(block)
                    else:
                        yield key, (low, high)
