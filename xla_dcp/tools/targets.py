"""Where a conversion writes, and in which format."""

import posixpath
import re
from dataclasses import dataclass
from typing import Literal

from xla_dcp.errors import CheckpointError
from xla_dcp.format.checkpoint import METADATA, checkpoint_store
from xla_dcp.stores.base import ConflictError, Store, is_plain_name
from xla_dcp.stores.uris import StorageOptions, open_store, split

Format = Literal["xla-dcp", "safetensors", "torch"]
INDEX_NAME, _INDEX_SUFFIX = "model.safetensors.index.json", ".safetensors.index.json"
_BY_SUFFIX: dict[str, Format] = {
    ".safetensors": "safetensors",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch"),
}
# A folder of such a name would only be a surprise.
_OTHER_SUFFIX = re.compile(r"\.(gguf|h5|json|msgpack|np[yz]|onnx|pkl|safetensor|tar|zip)")


@dataclass(frozen=True)
class Target:
    format: Format
    store: Store
    name: str
    """The file whose arrival completes the target."""

    @property
    def is_sharded(self) -> bool:
        return self.format == "safetensors" and self.name.lower().endswith(_INDEX_SUFFIX)

    @property
    def single_name(self) -> str:
        """Beside an index, a file of this name is what `from_pretrained` would load instead."""
        return self.name[: -len(".index.json")] if self.is_sharded else self.name

    @property
    def uri(self) -> str:
        return self.store.uri if self.format == "xla-dcp" else self.store.where(self.name)

    def require_free(self) -> None:
        for name in dict.fromkeys((self.name, self.single_name)):
            if self.store.size(name) is not None:
                taken = self.uri if name == self.name else self.store.where(name)
                raise ConflictError(f"{taken} exists already; pass --overwrite to replace it")


def find_target(uri: str, to: Format | None, storage_options: StorageOptions) -> Target:
    parent, name = split(uri)
    suffix = "" if uri.endswith("/") else posixpath.splitext(name)[1].lower()
    implied = "safetensors" if name.lower().endswith(_INDEX_SUFFIX) else _BY_SUFFIX.get(suffix)
    if to is None and implied is None and _OTHER_SUFFIX.fullmatch(suffix):
        raise CheckpointError(
            f"xla-dcp writes no {suffix} files; name a .pt or .safetensors file, or pass --to"
        )
    chosen = to or implied or "xla-dcp"
    if chosen == "torch" or chosen == implied:
        store = open_store(parent, storage_options)
        if not is_plain_name(name) or uri.endswith("/") or _is_folder(store, name):
            folder = open_store(uri, storage_options).uri
            raise CheckpointError(f"{folder} is a folder, and this target is one file; name it")
        return Target(chosen, store, name)
    if is_plain_name(name) and name != METADATA and _is_file(parent, name, storage_options):
        file = open_store(uri, storage_options).uri
        raise CheckpointError(f"{file} is a file, and this target is a folder; pick another name")
    if chosen == "safetensors":
        return Target(chosen, open_store(uri, storage_options), INDEX_NAME)
    return Target(chosen, checkpoint_store(uri, storage_options), METADATA)


def _is_folder(store: Store, name: str) -> bool:
    return store.size(name) is None and name in store.listing().folders


def _is_file(parent: str, name: str, storage_options: StorageOptions) -> bool:
    return open_store(parent, storage_options).size(name) is not None
