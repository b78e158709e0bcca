"""The keys of a peft adapter in a checkpoint, and what peft calls them in its file."""

from collections.abc import Iterable, Mapping
from typing import Any

from xla_dcp.errors import CheckpointError, name_some

FILE = "adapter_model.safetensors"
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
    keys: Iterable[str], adapter: str, config: Any, *, is_trainable: bool
) -> dict[str, str]:
    """By name in the file. What else a `Trainable` has saved has changed, so it goes along."""
    own, others, bias = dict[str, str](), dict[str, str](), getattr(config, "bias", "none")
    holders = (_PREFIXES[_method(config)], *_HOLDERS)
    for key in keys:
        parts = key.split(".")
        at = next((n for n, part in enumerate(parts[:-1]) if part.startswith(holders)), None)
        if at is None:
            is_bias = bias != "none" and parts[-1] == "bias"
            if (is_trainable or is_bias) and "original_module" not in parts:
                others[key] = key
        elif parts[at + 1] == adapter and parts[at] != "trainable_tokens_original":
            end = at if parts[at] == "modules_to_save" else at + 1
            rest = [] if parts[at] == "lora_magnitude_vector" else parts[at + 2 :]
            own[".".join(parts[:end] + rest)] = key
    if not own:
        raise CheckpointError(f"the checkpoint holds no weight of an adapter named {adapter!r}")
    return others | own


def _method(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))
