"""What a reader needs from a checkpoint, whichever program wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from xla_dcp.errors import (
    CheckpointError,
    CorruptCheckpointError,
    MalformedError,
    printable,
)
from xla_dcp.format.chunks import Chunks, File
from xla_dcp.format.header import Entry, Header
from xla_dcp.format.tree import Tree, build_tree
from xla_dcp.geometry.boxes import Box
from xla_dcp.geometry.mosaics import Mosaic
from xla_dcp.stores.base import Store
from xla_dcp.stores.uris import StorageOptions, Uri, open_store, split

METADATA = ".metadata"
Region = tuple[Entry, tuple[Box, ...]]


class ReplacedError(CheckpointError):
    """Another save was committed at the URI during the read."""


class Checkpoint(ABC):
    store: Store

    def __init__(self, uri: str, header: Header, files: Sequence[File]) -> None:
        self.uri = uri
        self.header = header
        self.files = files
        self.origin = header.attempt
        """Ranks that agree on this are sure to find the same bytes in the files."""
        self.entries = {entry.key: entry for entry in header.entries}
        self.decoded: Mapping[str, Any] = {}
        """Values that came with the index, and so have no chunks. Looking one up may raise."""
        self.remade: Mapping[str, Mosaic] = {}
        """The tensors that layout rules have put together."""
        self.moments: Collection[str] = ()
        """Those of them that are an optimizer's."""
        self.kin: Mapping[str, str] = {}
        """For those that take some columns of a saved one, its key. They share all their bytes."""

    @property
    def stored(self) -> "Checkpoint":
        """As it is without layout rules."""
        return self

    def stored_keys(self, keys: Iterable[str]) -> Iterable[str]:
        return keys

    @abstractmethod
    def locate(self, regions: Sequence[Region]) -> list[Chunks]:
        """For each region, checked chunks that cover it. Every entry must hold data."""

    def has_chunks(self, entry: Entry) -> bool:
        return entry.kind != "meta" and entry.nbytes > 0 and entry.key not in self.decoded

    def files_of(self, entry: Entry) -> set[int]:
        """The places in `files` of those that hold the entry's data."""
        return set(self.locate([(entry, (Box.whole(entry.shape),))])[0].files.tolist())

    @abstractmethod
    def require_not_replaced(self) -> None:
        """Raise if it has been overwritten or deleted since it was opened."""

    def confirm_reads(self) -> None:  # noqa: B027
        """After the last read, raise unless all were of one version. Our files never change."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Tell an overwrite or a prune, which deletes the files being read, from damage."""
        try:
            yield
        except CorruptCheckpointError:
            self.require_not_replaced()
            raise

    @cached_property
    def tree(self) -> Tree:
        with blaming(self.uri):
            return build_tree(self.header.nodes, self.entries)


def checkpoint_store(uri: Uri, storage_options: StorageOptions) -> Store:
    """The folder that `uri` means. A path to `.metadata` means the folder that holds it."""
    parent, name = split(uri)
    return open_store(parent if name == METADATA else uri, storage_options)


@contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except MalformedError as error:
        raise CorruptCheckpointError(f"{where} is damaged: {printable(str(error))}") from None
