"""The checkpoints of transformers' own Trainer: finding a whole one, and reading it strictly."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from xla_dcp.errors import CheckpointError, warn
from xla_dcp.hf.conversions import translate
from xla_dcp.hf.trainer_weights import bare
from xla_dcp.layout import Rename
from xla_dcp.restoring.opening import open_checkpoint
from xla_dcp.restoring.restore import restore

STATE_FILE = "trainer_state.json"
_NAME = re.compile(r"checkpoint-([0-9]+)")


def step_in_name(folder: str | Path) -> int | None:
    return int(found[1]) if (found := _NAME.fullmatch(Path(folder).name)) else None


def saved_state(folder: str | Path) -> dict[str, Any]:
    return dict(json.loads(Path(folder, STATE_FILE).read_bytes()))


def is_whole(folder: str | Path) -> bool:
    """The Trainer writes its state last."""
    try:
        saved_state(folder)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return not Path(folder, "checkpoint-is-incomplete.txt").exists()


def folders_in(output_dir: str) -> dict[int, tuple[str, bool]]:
    """By step, each with whether it is whole."""
    steps = {path: step_in_name(path) for path in Path(output_dir).glob("checkpoint-*")}
    return {step: (str(path), is_whole(path)) for path, step in steps.items() if step is not None}


def needs_own_loader(folder: str, trainer: Any) -> bool:
    """Only accelerate knows the files that it wrote for FSDP."""
    return bool(trainer.is_fsdp_enabled) and any(Path(folder).glob("pytorch_model_fsdp*"))


def has_weights(folder: str) -> bool:
    return any(Path(folder).glob("*model*"))


def has_adapter(folder: str) -> bool:
    return any(Path(folder).glob("adapter_model.*")) or any(Path(folder).glob("*/adapter_model.*"))


def restore_weights(model: torch.nn.Module, folder: str) -> None:
    """transformers would only log the names that do not match, such as all of XLA's FSDPv2."""
    with bare(model) as plain:
        optional = getattr(plain, "_keys_to_ignore_on_save", None) or None
        restore(plain, folder, optional=optional, **_conversions(plain, folder))


def _conversions(model: torch.nn.Module, folder: str) -> dict[str, Any]:
    """`save_pretrained` writes some models in an older layout, such as Mixtral's experts."""
    if not (isinstance(model, PreTrainedModel) and Path(folder, "config.json").exists()):
        return {}
    entries = open_checkpoint(folder, None, trusted=False).entries
    found = translate(
        model, {key: entry.shape for key, entry in entries.items() if entry.is_tensor}
    )
    rules = [*found.rules, *(Rename(name, key) for name, key in found.results.items())]
    return {"rename": lambda key: found.names.get(key, key), "layout": rules}


def restore_optimizer(optimizer: Any, scheduler: Any, folder: str, *, trusted: bool) -> None:
    if Path(folder, "optimizer.pt").exists():
        restore(optimizer, Path(folder, "optimizer.pt"), trusted=trusted)
        scheduler.load_state_dict(torch.load(Path(folder, "scheduler.pt"), weights_only=True))
    elif any(Path(folder).glob("optimizer*")) or any(Path(folder).glob("global_step*")):
        raise CheckpointError(
            f"the optimizer in {folder} was saved by FSDP or DeepSpeed; resume with the same"
        )
    else:
        warn_of_model_only(folder)


def warn_of_model_only(where: str) -> None:
    warn(f"{where} holds only the model, so the optimizer and the learning rate start afresh")
