"""`from_pretrained`."""

import copy
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import transformers

from xla_dcp.errors import CheckpointError, CheckpointWarning, name_some, warn
from xla_dcp.format.frames import torch_dtype
from xla_dcp.format.header import Entry
from xla_dcp.hf import models
from xla_dcp.hf.conversions import translate
from xla_dcp.hf.locating import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, find_model
from xla_dcp.layout import Rename as RenameRule
from xla_dcp.options import DEFAULT_MEMORY_LIMIT, Progress, ReadOptions, bytes_of
from xla_dcp.ranks.calls import Ranks, Timeout, ranks_of
from xla_dcp.restoring.choosing import Matching
from xla_dcp.restoring.reading import Reading
from xla_dcp.restoring.restore import run_restore
from xla_dcp.state.names import KeyFinder, Keys, Rename, SavedNames, unwrapped
from xla_dcp.stores.uris import StorageOptions, Uri
from xla_dcp.tensors.adapters import Destination, Partition
from xla_dcp.tensors.base import whole_boxes

# AutoConfig would take these for itself, and they would have no effect.
_FOR_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "subfolder", "token")


def from_pretrained(
    name_or_folder: Uri,
    *,
    mesh: Any = None,
    partition: Partition | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    prepare: Callable[[Any], object] | None = None,
    model_class: Any = None,
    config: Any = None,
    revision: str | None = None,
    strict: bool = True,
    rename: Rename = None,
    exclude: Keys = None,
    optional: Keys = None,
    read_once: bool | None = None,
    process_group: dist.ProcessGroup | None = None,
    timeout: Timeout = None,
    alone: bool = False,
    storage_options: StorageOptions = None,
    memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    threads: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Any:
    """A transformers model, streamed straight onto a mesh or a device. Every rank must call this.

        model = xla_dcp.hf.from_pretrained("openai-community/gpt2", mesh=mesh, partition=partition)

    Args:
        name_or_folder: A model on the Hub, or a folder on a disk or a bucket.
        dtype: By default the config's, or else that of the weights.
        prepare: Called with the model while its weights are on meta, as for `fully_shard`.
        model_class: A model's class or an Auto class. By default, the one that the config names.
        config: In place of the saved one.
        revision: A branch, tag or commit on the Hub.
        exclude: These weights are not read, but are made by the model's `_init_weights`.
        optional: These may be unexpected, or missing, and then are made likewise.
        settings: Changes to the saved config, such as `num_labels` or `attn_implementation`.

    The other arguments are those of `xla_dcp.restore`, and keys are those of the model.
    """
    began, ranks = time.perf_counter(), ranks_of(process_group, timeout, alone=alone)
    with ranks.call("from_pretrained"):
        ranks.raise_earlier_failure()
        limit, chosen = bytes_of(memory_limit), models.as_dtype(dtype)
        options = ReadOptions(storage_options, limit, threads, progress, read_once=read_once)
        destination = Destination(device, mesh, partition)
        matching = Matching(strict, rename, destination, None, exclude, optional)
        _check_settings(config, settings)
        files, reading = find_model(name_or_folder, revision, options, ranks)
        config, generation = _configs(str(name_or_folder), files, config, settings)
        if (model_class := model_class or models.named_class(config)) is None:
            raise CheckpointError(
                f"the config names no class that transformers has ({config.architectures}); pass "
                "model_class=, such as transformers.AutoModelForCausalLM"
            )
        saved = _saved_tensors(reading, rename)
        model = models.build_empty(model_class, config, chosen or _dtype_of(config, saved))
        expected = _fit(model, saved, reading, matching, ranks)
        if prepare is not None:
            _prepare(model, prepare)
        with warnings.catch_warnings():
            # The dtype is the one that the caller or the config asks for.
            warnings.filterwarnings("ignore", "the restore casts", CheckpointWarning)
            report = run_restore(model, reading, matching, ranks, began)
    if ADAPTER_CONFIG in files:
        warn(f"the adapter in {reading.checkpoint.store.uri} is not applied; load it with peft")
    if generation is not None and model.can_generate():
        model.generation_config = generation
    if odd := [key for key in (*report.missing, *report.unexpected) if key not in expected]:
        warn(f"the model and {reading.checkpoint.uri} do not both have {name_some(odd)}")
    return model.eval()


def _check_settings(config: Any, settings: dict[str, Any]) -> None:
    if settings.pop("trust_remote_code", False):
        raise CheckpointError("a repository's code is never run; import it, and pass model_class=")
    if config is not None and not isinstance(config, transformers.PreTrainedConfig):
        raise CheckpointError(f"config= takes a model's config, not a {type(config).__name__}")
    if config is not None and settings:
        raise CheckpointError(f"beside config=, set {name_some(settings)} in that config")
    if for_hub := [name for name in _FOR_THE_HUB if name in settings]:
        raise CheckpointError(f"{name_some(for_hub)} is no option of from_pretrained")


def _configs(
    name: str, files: Mapping[str, bytes], config: Any, settings: Mapping[str, Any]
) -> tuple[Any, Any]:
    with tempfile.TemporaryDirectory() as folder:
        for file, data in files.items():
            Path(folder, file).write_bytes(data)
        if config is not None:
            config, unknown = copy.deepcopy(config), settings
        elif CONFIG in files:
            config, unknown = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, return_unused_kwargs=True, **settings
            )
        else:
            raise CheckpointError(f"{name} has no {CONFIG}; name a model's folder, or pass config=")
        has_own = GENERATION_CONFIG in files
        generation = transformers.GenerationConfig.from_pretrained(folder) if has_own else None
    if odd := [key for key in unknown if key in settings]:
        raise CheckpointError(
            f"{name_some(odd)} is no option of from_pretrained, and no setting of the saved config"
        )
    if getattr(config, "quantization_config", None):
        raise CheckpointError(f"{name} is quantised; load it with transformers' from_pretrained")
    config.name_or_path = name
    return config, generation


def _saved_tensors(reading: Reading, rename: Rename) -> dict[str, Entry]:
    entries, names = reading.checkpoint.entries, SavedNames(reading.checkpoint.tree, rename)
    leaves = ((name, entries[x.node.key]) for name, x in names.exact.items() if x.is_leaf)
    return {name: entry for name, entry in leaves if entry.is_tensor}


def _dtype_of(config: Any, saved: Mapping[str, Entry]) -> torch.dtype:
    floats = (x.dtype for x in saved.values() if x.dtype.endswith(("t16", "t32", "t64")))
    stored = next((torch_dtype(name) for name in floats if "float" in name), torch.float32)
    return models.as_dtype(config.dtype) or stored


def _fit(
    model: Any, saved: Mapping[str, Entry], reading: Reading, matching: Matching, ranks: Ranks
) -> set[str]:
    """Ready the model and `matching` for each other. Return the keys that one side may lack."""
    translation = translate(model, {name: entry.shape for name, entry in saved.items()})
    names = {entry.key: translation.names.get(name, name) for name, entry in saved.items()}
    results = translation.results
    matching.rename = lambda key: names.get(key, key)
    matching.rules = [*translation.rules, *map(RenameRule, results, results.values())]
    by_key = {key: saved[name] for name, key in translation.names.items()}
    _untie_what_differs(model, by_key, reading, ranks)
    keys = list(model.state_dict())
    finder = KeyFinder([*keys, *translation.unused])
    excluded, optional = (finder.find_all(x)[0] for x in (matching.exclude, matching.optional))
    missing = set(keys).difference(by_key, results.values())
    for tied in models.tied_keys(model):
        missing -= set() if missing.issuperset(tied) else set(tied)
    # Replicas must start alike, however the ranks are seeded.
    seed = ranks.broadcast(
        int(torch.randint(1 << 62, (), device="cpu")) if missing or excluded else 0
    )
    if unset := models.initialise(model, missing | excluded, seed):
        warn(
            f"the model's _init_weights gives {name_some(unset)} no values, so they start as zeros"
        )
    lists = SimpleNamespace(missing_keys={*missing}, unexpected_keys={*translation.unused.values()})
    model._adjust_missing_and_unexpected_keys(lists)
    obsolete = (
        key for key, name in translation.unused.items() if name not in lists.unexpected_keys
    )
    matching.optional = expected = optional.union(missing - lists.missing_keys, obsolete)
    return expected


def _prepare(model: Any, prepare: Callable[[Any], object]) -> None:
    before, ties = set(map(unwrapped, model.state_dict())), models.tied_keys(model)
    prepare(model)
    after = {unwrapped(key): x for key, x in model.state_dict(keep_vars=True).items()}
    if odd := sorted(before ^ after.keys()):
        raise CheckpointError(
            f"prepare= has added or removed {name_some(odd)}. It may only shard and wrap; change "
            "the model, or add an adapter, once it is loaded"
        )
    for keys in ties:
        if len({id(after[unwrapped(key)]) for key in keys}) > 1:
            raise CheckpointError(
                f"prepare= has untied {name_some(keys)}. Shard them in one call, or tie them again "
                "at its end"
            )


def _untie_what_differs(
    model: Any, saved: Mapping[str, Entry], reading: Reading, ranks: Ranks
) -> None:
    """As transformers does, where the config ties what the files hold apart."""

    def differing() -> Iterator[str]:
        for keys in models.tied_keys(model):
            first, *others = [key for key in keys if key in saved] or [""]
            for key in others:
                if not reading.are_equal(saved[first], saved[key], whole_boxes(saved[key].shape)):
                    yield key

    if keys := ranks.broadcast(list(differing()) if ranks.is_first else None):
        warn(
            f"the config ties {name_some(keys)}, but other values are saved there, so it is untied"
        )
    for key in keys:
        models.replace_weight(model, [key], model.get_parameter(key), "meta")
        model.all_tied_weights_keys.pop(key, None)
