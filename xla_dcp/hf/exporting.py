"""`export`."""

import copy
import importlib
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from xla_dcp.errors import CheckpointError, StateMismatchError, name_some, warn
from xla_dcp.format.checkpoint import Checkpoint
from xla_dcp.format.frames import dtype_name, torch_dtype
from xla_dcp.format.header import Entry
from xla_dcp.hf import adapters, models
from xla_dcp.hf.conversions import translate
from xla_dcp.layout import reverse
from xla_dcp.options import DEFAULT_MEMORY_LIMIT, Progress, ReadOptions, bytes_of
from xla_dcp.restoring.laying_out import lay_out
from xla_dcp.restoring.opening import open_checkpoint
from xla_dcp.restoring.outlines import Outline
from xla_dcp.restoring.reading import Reading
from xla_dcp.state.frozen import FROZEN_KEY
from xla_dcp.state.names import WRAPPERS_AND_DDP, unwrapped
from xla_dcp.stores.base import ConflictError
from xla_dcp.stores.uris import StorageOptions, Uri, open_store
from xla_dcp.tensors.base import whole_boxes
from xla_dcp.tensors.cores import torch_threads
from xla_dcp.tools.bands import start_reading
from xla_dcp.tools.export import Export
from xla_dcp.tools.selection import Selection
from xla_dcp.tools.targets import INDEX_NAME, Target
from xla_dcp.tools.to_safetensors import write_safetensors


class _Plan(NamedTuple):
    reading: Reading
    entries: dict[str, Entry]
    """By name in the files."""
    configs: list[Any]
    file: str
    uncast: Collection[str] = ()


def export(
    checkpoint: Uri,
    folder: Uri,
    *,
    config: Any,
    key: str | None = "model",
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    generation_config: Any = None,
    adapter: str | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    trusted: bool = False,
    memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    progress: Progress | None = None,
) -> None:
    """Stream a checkpoint's model to a folder that `from_pretrained` opens. Call it on one rank.

        xla_dcp.hf.export("gs://bucket/run/100", "my-model", config=model.config)

    Args:
        config: The model's `config`. For an adapter that peft loads, its `peft_config`.
        key: Where the model is in the saved state, or None if it is all of it.
        dtype: Cast the floating-point weights.
        model_class: Needed only if the weights fit several classes, and the config names none.
        generation_config: To write beside the config.
        adapter: Which to write, if there are several, or one that is not named "default".
        overwrite: Replace the weights that are in `folder`.
        storage_options: For whichever of `checkpoint` and `folder` is not on a local disk.

    The other arguments are those of `xla_dcp.restore`.
    """
    options = ReadOptions(None, bytes_of(memory_limit), None, progress, trusted=trusted)
    cast, shard_bytes = models.as_dtype(dtype), bytes_of(max_shard_size)
    source = open_checkpoint(checkpoint, _for(checkpoint, storage_options), trusted=trusted)
    reading, saved = start_reading(source, options), _under(source, key)
    if chosen := adapters.chosen_adapter(config, adapter):
        plan = _of_adapter(reading, saved, *chosen)
    elif isinstance(config, transformers.PreTrainedConfig):
        plan = _of_model(reading, saved, copy.deepcopy(config), model_class, cast)
    else:
        raise CheckpointError(f"config= takes a model's config, not a {type(config).__name__}")
    target = Target("safetensors", open_store(folder, _for(folder, storage_options)), plan.file)
    if not overwrite and any(map(target.store.size, {target.name, target.single_name})):
        raise ConflictError(f"{target.store.uri} holds a model already; pass overwrite=True")
    files = dict(_files_of([*plan.configs, *filter(None, [generation_config])]))
    selection = Selection(plan.reading.checkpoint.tree, plan.entries)
    job = Export(plan.reading, selection, dtype_name(cast) if cast else None, [source], plan.uncast)
    plan.reading.check_files(entry.key for entry in plan.entries.values())
    with torch_threads(1):
        write_safetensors(job, target, shard_bytes, overwrite)
    for name, data in files.items():
        target.store.write_stream(name, [data], overwrite=True)
    target.store.sync()
    job.warn_of_overflow()


def _for(uri: Uri, storage_options: StorageOptions) -> StorageOptions:
    return storage_options if "://" in str(uri) else None


def _under(source: Checkpoint, key: str | None) -> dict[str, Entry]:
    """By the model's own keys."""
    prefix = unwrapped(f"{key.rstrip('.')}.", WRAPPERS_AND_DDP) if key else ""
    found = {
        name.removeprefix(prefix): entry
        for entry in source.entries.values()
        if (name := unwrapped(entry.key, WRAPPERS_AND_DDP)).startswith(prefix)
    }
    if not found:
        tops = name_some(dict.fromkeys(name.partition(".")[0] for name in source.entries))
        raise StateMismatchError(
            f"{source.uri} has nothing under {key!r}, but holds {tops}; pass the model's key=, or "
            "key=None if it is all of the checkpoint"
        )
    if hollow := [entry.key for entry in found.values() if entry.kind == "meta"]:
        raise StateMismatchError(f"{name_some(hollow)} were on meta when they were saved")
    return found


def _of_adapter(reading: Reading, saved: Mapping[str, Entry], name: str, config: Any) -> _Plan:
    shapes = {key: x.shape for key, x in saved.items() if x.is_tensor and key != FROZEN_KEY}
    keys = adapters.adapter_keys(shapes, name, config, is_trainable=FROZEN_KEY in saved)
    config = copy.deepcopy(config)
    config.inference_mode = True
    return _Plan(reading, {new: saved[old] for new, old in keys.items()}, [config], adapters.FILE)


def _of_model(
    reading: Reading,
    saved: Mapping[str, Entry],
    config: Any,
    model_class: Any,
    cast: torch.dtype | None,
) -> _Plan:
    if FROZEN_KEY in saved or any(key.startswith(adapters.WRAPPER) for key in saved):
        raise CheckpointError(
            f"{reading.checkpoint.uri} holds a peft model, or only the trainable weights. For an "
            "adapter, pass config=model.peft_config; for a whole model, save one without either"
        )
    counts = Counter[str]()
    for entry in saved.values():
        counts[entry.dtype] += entry.nbytes * (entry.dtype in Export.CAST)
    dtype = cast or torch_dtype(max(Export.CAST, key=counts.__getitem__))
    model = _model_for(saved, config, model_class, dtype, reading.checkpoint.uri)
    entries = _each_once(model, _by_key(model, saved), reading)
    blank = {key: torch.empty(entry.shape, device="meta") for key, entry in entries.items()}
    # Its published layout, which other programs expect too.
    shapes = {key: tuple(x.shape) for key, x in revert_weight_conversion(model, blank).items()}
    translation = translate(model, shapes)
    made_up = {entries[key].key: name for name, key in translation.results.items()}
    if lost := entries.keys() - {*translation.names.values(), *translation.results.values()}:
        raise CheckpointError(f"transformers would not find {name_some(sorted(lost))} again")
    uncast = {x.key for key, x in entries.items() if models.stays_float32(model, key, dtype)}
    if made_up:
        wanted = {name: shapes[key] for key, name in translation.names.items()}
        rename: Callable[[str], str] = lambda key: made_up.get(key, key)  # noqa: E731
        reading, names, _ = lay_out(reading, reverse(translation.rules), Outline(wanted), rename)
        found = (x for x in translation.names.values() if x in names.exact and x not in entries)
        entries |= {name: reading.checkpoint.entries[names.exact[name].node.key] for name in found}
    model.config.architectures = [type(model).__name__]
    entries = {key: entries[name] for key, name in translation.names.items()}
    return _Plan(reading, entries, [model.config], INDEX_NAME, uncast)


def _by_key(model: Any, saved: Mapping[str, Entry]) -> dict[str, Entry]:
    keys = ((key, unwrapped(key, WRAPPERS_AND_DDP)) for key in model.state_dict())
    return {key: saved[plain] for key, plain in keys if plain in saved}


def _model_for(
    saved: Mapping[str, Entry], config: Any, model_class: Any, dtype: torch.dtype, uri: str
) -> Any:
    """A config often names no class, or the one that its base model had."""
    tried: dict[Any, list[str]] = {}
    if first := model_class or models.named_class(config):
        if not (faults := _faults(model := models.build_empty(first, config, dtype), saved)):
            return model
        tried[model] = faults
    for other in () if model_class else _classes_for(config):
        with suppress(Exception):  # Not every head can be built from every config.
            model = models.build_empty(other, copy.deepcopy(config), dtype)
            tried[model] = _faults(model, saved)
    fitting = [model for model, faults in tried.items() if not faults]
    if len(fitting) == 1:
        return fitting[0]
    if fitting or not tried:
        classes = name_some(type(model).__name__ for model in fitting) or "no known class"
        raise CheckpointError(f"the weights in {uri} fit {classes}; pass model_class=")
    nearest = min(tried, key=lambda model: len(tried[model]))
    lines = [f"the weights in {uri} do not fit {type(nearest).__name__} with this config."]
    raise StateMismatchError("\n  ".join(lines + tried[nearest][:20]))


def _classes_for(config: Any) -> Iterator[Any]:
    with suppress(ImportError):
        name = type(config).__module__.replace(".configuration_", ".modeling_")
        for one in vars(importlib.import_module(name)).values():
            if isinstance(one, type) and getattr(one, "config_class", None) is type(config):
                yield one


def _faults(model: Any, saved: Mapping[str, Entry]) -> list[str]:
    wanted, found = model.state_dict(), _by_key(model, saved)
    tied = {key for keys in models.tied_keys(model) if found.keys() & keys for key in keys}
    used = {entry.key for entry in found.values()}
    return [
        *(f"{key!r} is missing" for key in wanted if key not in found and key not in tied),
        *(f"{x.key!r} is unexpected" for x in saved.values() if x.key not in used),
        *(
            f"{entry.key!r} is {list(entry.shape)}, and not {list(wanted[key].shape)}"
            for key, entry in found.items()
            if entry.shape != wanted[key].shape
        ),
    ]


def _each_once(model: Any, entries: dict[str, Entry], reading: Reading) -> dict[str, Entry]:
    for keys in models.tied_keys(model):
        first = entries.setdefault(keys[0], next(entries[key] for key in keys if key in entries))
        for key in keys[1:]:
            if key in entries and not reading.are_equal(
                first, entries[key], whole_boxes(first.shape)
            ):
                # `module.to("xla")` unties weights, and training then moves them apart.
                warn(
                    f"the config ties {key!r} to {keys[0]!r}, but they differ, so both are written"
                )
            else:
                entries.pop(key, None)
    return entries


def _files_of(configs: list[Any]) -> Iterator[tuple[str, bytes]]:
    with tempfile.TemporaryDirectory() as folder:
        for config in configs:
            config.save_pretrained(folder)
        yield from ((path.name, path.read_bytes()) for path in Path(folder).iterdir())
