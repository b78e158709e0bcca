"""The keys of a peft adapter in a checkpoint, and what peft calls them in its file."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from xla_dcp.errors import CheckpointError, StateMismatchError, name_some
from xla_dcp.hf import models
from xla_dcp.state.names import WRAPPERS_AND_DDP, unwrapped

Shapes = Mapping[str, tuple[int, ...]]
FILE, WRAPPER = "adapter_model.safetensors", "base_model.model."
# The methods whose files hold the adapter's part of the state dict, and nothing that is computed.
_PREFIXES = {"LORA": "lora_", "IA3": "ia3_"}
_HOLDERS = ("modules_to_save", "trainable_tokens_")


def chosen_adapter(config: Any, adapter: str | None) -> tuple[str, Any] | None:
    """Its name and its config. None unless `config` is one of peft's, or a dict of them."""
    configs = config if isinstance(config, Mapping) else {adapter or "default": config}
    if not configs or not all(hasattr(one, "peft_type") for one in configs.values()):
        return None
    name = next(iter(configs)) if adapter is None and len(configs) == 1 else adapter
    if name is None or name not in configs:
        raise CheckpointError(f"pass adapter= to choose one of {name_some(configs)}")
    if _method(configs[name]) not in _PREFIXES:
        raise CheckpointError(
            f"export writes LoRA and IA3 adapters; for {_method(configs[name])}, restore the model "
            "and call its save_pretrained"
        )
    return name, configs[name]


def adapter_keys(
    shapes: Shapes, adapter: str, config: Any, *, is_trainable: bool
) -> dict[str, str]:
    """By name in the file. What else a `Trainable` has saved has changed, so it goes along."""
    own, others, bias = dict[str, str](), dict[str, str](), getattr(config, "bias", "none")
    holders = (_PREFIXES[_method(config)], *_HOLDERS)
    resized = resized_weights(shapes, config.base_model_name_or_path)
    for key in shapes:
        parts = key.split(".")
        at = next((n for n, part in enumerate(parts[:-1]) if part.startswith(holders)), None)
        if at is None:
            is_bias = bias != "none" and parts[-1] == "bias"
            if (is_trainable or is_bias or key in resized) and "original_module" not in parts:
                others[key] = key
        elif parts[at + 1] == adapter and parts[at] != "trainable_tokens_original":
            end = at if parts[at] == "modules_to_save" else at + 1
            rest = [] if parts[at] == "lora_magnitude_vector" else parts[at + 2 :]
            own[".".join(parts[:end] + rest)] = key
    if not own:
        raise CheckpointError(f"the checkpoint holds no weight of an adapter named {adapter!r}")
    if faults := list(_faults({name: shapes[key] for name, key in own.items()}, config)):
        raise StateMismatchError(
            "\n  ".join(["the adapter does not fit its config.", *faults[:20]])
        )
    # transformers' own `add_adapter` puts no wrapper around the model.
    return {WRAPPER + name.removeprefix(WRAPPER): key for name, key in (others | own).items()}


def _faults(shapes: Shapes, config: Any) -> Iterator[str]:
    from peft.tuners.tuners_utils import check_target_module_exists

    for name, shape in shapes.items():
        layer, is_lora, _ = name.partition(".lora_A.weight")
        if not is_lora or getattr(config, "target_parameters", None):
            continue
        if config.target_modules not in (None, "all-linear") and (
            check_target_module_exists(config, layer.removeprefix(WRAPPER)) is False
        ):
            yield f"{layer!r} is not among its target_modules"
        if shape[0] not in (config.r, *config.rank_pattern.values()):
            yield f"{layer!r} has the rank {shape[0]}, and not {config.r}"
        if (f"{layer}.lora_magnitude_vector" in shapes) != config.use_dora:
            yield f"{layer!r} was not made with use_dora={config.use_dora}"


def resized_weights(shapes: Shapes, base: str | None) -> list[str]:
    """The keys whose vocabulary is not the base's, if the base's config is on this machine."""
    try:
        config = transformers.AutoConfig.from_pretrained(
            base or "", local_files_only=True, trust_remote_code=False
        )
        words = config.get_text_config().vocab_size
    except (OSError, ValueError, AttributeError):
        return []
    if (kind := models.named_class(config)) is None:
        return []
    weights = models.build_empty(kind, config, torch.float32).state_dict()
    rest = {key: x.shape[1:] for key, x in weights.items() if x.shape[:1] == (words,)}
    return [
        key
        for key, shape in shapes.items()
        if rest.get(_base_key(key)) == shape[1:] and shape[:1] != (words,)
    ]


def _base_key(key: str) -> str:
    """What a weight was called before peft wrapped its layer."""
    return unwrapped(key, WRAPPERS_AND_DDP | {"base_layer", "token_adapter"}).removeprefix(WRAPPER)


def _method(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))
