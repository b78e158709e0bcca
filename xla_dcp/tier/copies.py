"""Finding the copies of a local step's files, and reading each block from a sound one."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from xla_dcp.errors import CheckpointError, CorruptCheckpointError, name_some
from xla_dcp.geometry.ranges import Run
from xla_dcp.ranks.calls import Ranks
from xla_dcp.ranks.lending import Loans, lending
from xla_dcp.stores.base import MissingBytesError, StorageError, Store
from xla_dcp.tier.folders import SharedIndex, sound_index
from xla_dcp.transfer.parts import Extent
from xla_dcp.transfer.source import ByteSource, Damage, bad_blocks

TIERS = ("local", "peers", "durable")
_LOG = logging.getLogger("xla_dcp")


class Copies(NamedTuple):
    checkpoint: SharedIndex
    holders: Sequence[Sequence[int]]
    """For each file, the ranks whose folders have it at its size."""
    durable: Store | None = None
    """The step's folder in the run, if that has some of the files."""
    uploaded: Collection[str] = ()

    @property
    def lost(self) -> list[str]:
        files = zip(self.checkpoint.files, self.holders, strict=True)
        return [f.name for f, ranks in files if f.size and not (ranks or f.name in self.uploaded)]

    def require_whole(self) -> None:
        if lost := self.lost:
            raise CorruptCheckpointError(
                f"{len(lost)} of the {len(self.holders)} files of {self.checkpoint.uri} are on no "
                f"host: {name_some(lost, 2)}"
            )


def locate(folder: Store, ranks: Ranks) -> Copies:
    """Every rank gets the index, from the first that has it, and hears who has which files."""
    index, sizes = sound_index(folder), {}
    with suppress(StorageError):
        sizes = folder.listing().files
    has_index = ranks.decide(index is not None, bytes)
    if not any(has_index):
        raise CorruptCheckpointError(f"no host has a sound index of {folder.uri}")
    if index is None or not all(has_index):
        index = SharedIndex(
            folder, ranks.broadcast(index.data if index else None, has_index.index(True))
        )
    held = tuple(n for n, (_, name, size) in enumerate(index.files) if sizes.get(name, -1) >= size)
    holders: list[list[int]] = [[] for _ in index.files]
    for numbers, alike in ranks.decide(held, _group_alike).items():
        for number in numbers:
            holders[number] += alike
    return Copies(index, holders)


def _group_alike(held: list[tuple[int, ...]]) -> dict[tuple[int, ...], list[int]]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, numbers in enumerate(held):
        groups.setdefault(numbers, []).append(rank)
    return groups


class _Place(NamedTuple):
    tier: str
    where: str
    read: Callable[[int, memoryview], bool]


class CopySource(ByteSource):
    """It tries this host's folder, then other ranks, then the run. Each mends the last's blocks."""

    def __init__(self, copies: Copies, rank: int, loans: Loans | None) -> None:
        super().__init__(copies.checkpoint.files)
        self._copies, self._rank, self._loans = copies, rank, loans
        self._lock, self._mended = threading.Lock(), set[int]()
        self.bytes_by_tier = Counter[str]()

    def fetch(self, run: Run[Extent], out: memoryview, *, is_filled: bool = False) -> Damage | None:
        bad, failed = [(0, len(out))], list[str]()
        for place in self._places(run.file):
            if all(place.read(run.start + start, out[start:stop]) for start, stop in bad):
                left = sorted({block for _, block in bad_blocks(run, out)})
                self._count(place, _length(bad) - _length(left))
                if not (bad := left):
                    self._note_mended(run.file, failed, place)
                    return None
            failed.append(place.where)
        fault = f"no copy of {self._files[run.file].name} is sound, in {', '.join(failed[:8])}"
        unsound = list(dict.fromkeys(key for key, _ in bad_blocks(run, out)))
        return Damage(fault, unsound or [one.key for one in run.members])

    def _places(self, file: int) -> Iterator[_Place]:
        (_, holders, durable, uploaded), name = self._copies, self._files[file].name
        if self._rank in holders[file]:
            yield _Place("local", self._copies.checkpoint.uri, partial(self._read_own, file))
        if self._loans is not None and (others := [r for r in holders[file] if r != self._rank]):
            first = (self._rank + file) % len(others)
            for rank in others[first:] + others[:first]:
                read = partial(self._loans.borrow, rank, file)
                yield _Place("peers", f"the folder of rank {rank}", read)
        if durable is not None and name in uploaded:
            yield _Place("durable", durable.uri, partial(_read, durable, name, MissingBytesError))

    def _read_own(self, file: int, offset: int, out: memoryview) -> bool:
        return _read(*self._files[file][:2], CheckpointError, offset, out)

    def _count(self, place: _Place, count: int) -> None:
        with self._lock:
            self.bytes_by_tier[place.tier] += count

    def _note_mended(self, file: int, failed: list[str], place: _Place) -> None:
        if failed and file not in self._mended:
            self._mended.add(file)
            message = "%s is damaged in %s, and was read from %s"
            _LOG.warning(message, self._files[file].name, failed[0], place.where)


@contextmanager
def reading_copies(
    copies: Copies,
    ranks: Ranks,
    memory_limit: int,
    lenders: Mapping[int, Collection[int]] | None = None,
) -> Iterator[CopySource]:
    """All ranks enter this. `lenders` has those that each rank may read from; by default, all."""
    if ranks.size == 1:
        yield CopySource(copies, ranks.rank, None)
        return

    def read(file: int, offset: int, out: memoryview) -> None:
        copies.checkpoint.store.read_into(copies.checkpoint.files[file].name, offset, out)

    own = borrowers = [rank for rank in range(ranks.size) if rank != ranks.rank]
    if lenders is not None:
        own = list(lenders[ranks.rank])
        borrowers = [rank for rank, theirs in lenders.items() if ranks.rank in theirs]
    with lending(ranks, read, memory_limit // 8, own, borrowers) as loans:
        yield CopySource(copies, ranks.rank, loans)


def _read(store: Store, name: str, damage: type[Exception], offset: int, out: memoryview) -> bool:
    with suppress(damage):
        store.read_into(name, offset, out)
        return True
    return False


def _length(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)
