"""From the name of a Hub model, or of a folder, to its settings and the place of its weights."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors as hub_errors

from xla_dcp.errors import CheckpointError, CheckpointNotFoundError
from xla_dcp.foreign.detection import open_file
from xla_dcp.options import ReadOptions
from xla_dcp.ranks.calls import Ranks
from xla_dcp.restoring.opening import open_checkpoint
from xla_dcp.restoring.reading import Reading
from xla_dcp.restoring.restore import open_reading
from xla_dcp.stores.uris import Uri, open_store

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
# In transformers' order. It takes the first, whatever else the folder holds.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HUB_OPTIONS = ("token", "endpoint")
_MAX_CONFIG_BYTES = 64 << 20


class Found(NamedTuple):
    settings: dict[str, bytes]
    """The files above, where they exist."""
    reading: Reading


def find_model(name: Uri, revision: str | None, options: ReadOptions, ranks: Ranks) -> Found:
    if not isinstance(name, str) or "://" in name or os.path.exists(name) or not _is_id(name):
        if revision is not None:
            raise CheckpointError(f"revision= is for a model on the Hub, and {name!r} is a folder")
        return _in_folder(name, options)
    hub: dict[str, Any] = {
        key: value for key, value in (options.storage_options or {}).items() if key in _HUB_OPTIONS
    }
    try:
        folder = Path(
            huggingface_hub.hf_hub_download(name, CONFIG, revision=revision, **hub)
        ).parent
    except (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError) as error:
        raise CheckpointNotFoundError(
            f"{name!r} is no folder, and the Hub has no such model or revision that you may read "
            f"({type(error).__name__})"
        ) from error
    except hub_errors.LocalEntryNotFoundError as error:
        raise CheckpointError(f"{name!r} is no folder, and the Hub cannot be reached") from error
    for file in (GENERATION_CONFIG, ADAPTER_CONFIG):
        with suppress(hub_errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(name, file, revision=folder.name, **hub)
    cached = _if_cached(folder, options)
    settings = _settings(folder, None)
    # The commit pins the files, so that every rank reads one version.
    if ranks.anyone(cached is None) or cached is None:
        return Found(settings, open_reading(f"hf://{name}@{folder.name}", options))
    return Found(settings, cached)


def _is_id(name: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(name)  # type: ignore[attr-defined]
    except hub_errors.HFValidationError:
        return False
    return True


def _in_folder(uri: Uri, options: ReadOptions) -> Found:
    store = open_store(uri, options.storage_options)
    files = (open_file(store, name, trusted=options.trusted) for name in _WEIGHTS)
    weights = next(filter(None, files), None)
    reading = open_reading(uri, options) if weights is None else Reading(weights, options)
    return Found(_settings(uri, options.storage_options), reading)


def _settings(uri: Uri, storage_options: Any) -> dict[str, bytes]:
    store, found = open_store(uri, storage_options), dict[str, bytes]()
    for name in (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG):
        if (size := store.size(name) or 0) > _MAX_CONFIG_BYTES:
            raise CheckpointError(f"{store.where(name)} is over {_MAX_CONFIG_BYTES} bytes long")
        found |= {name: bytes(store.read(name, 0, size))} if size else {}
    return found


def _if_cached(folder: Path, options: ReadOptions) -> Reading | None:
    try:
        reading = Reading(open_checkpoint(folder, trusted=options.trusted), options)
        reading.check_files(reading.checkpoint.entries)
    except CheckpointError:
        return None
    return reading
