"""What the Trainer refuses: a transformers that it does not fit, and settings it cannot honour."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from xla_dcp.errors import CheckpointError, name_some, warn
from xla_dcp.manager.manager import CheckpointManager
from xla_dcp.stores.redaction import public_uri
from xla_dcp.stores.uris import normalize

TESTED = "5.3 to 5.27"
# Those that the mixin overrides or calls, each with the first of its parameters.
_METHODS = {
    "train": "resume_from_checkpoint trial",
    "set_initial_training_values": "args dataloader",
    "_init_training_state": (
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial"
    ),
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_wrap_model": "model training",
    "_run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
        "steps_trained_in_current_epoch"
    ),
    "_load_rng_state": "checkpoint",
    "_maybe_log_save_evaluate": "",
    "_save_checkpoint": "model trial",
    "_finalize_training": "",
    "_load_best_model": "",
    "save_model": "output_dir _internal_call",
    "_save": "output_dir state_dict",
    "_get_output_dir": "trial",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_scaler": "checkpoint",
}
_BYPASSED = (
    "save_model",
    "_save",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
)
_SET_BY_ARGUMENTS = {
    "uri": "checkpoint_uri",
    "every": "save_steps",
    "keep": "save_total_limit",
    "keep_includes_best": "save_total_limit",
    "keep_best": "metric_for_best_model",
    "keep_best_count": "metric_for_best_model",
    "best_mode": "greater_is_better",
}


def require_known_methods(stock: type) -> None:
    functions = [inspect.unwrap(one) for one in vars(stock).values() if inspect.isfunction(one)]
    called = {name for function in functions for name in function.__code__.co_names} | {"train"}
    for name, parameters in _METHODS.items():
        wanted = ["self", *parameters.split()]
        if (method := getattr(stock, name, None)) is None:
            problem = "is missing"
        elif list(inspect.signature(method).parameters)[: len(wanted)] != wanted:
            problem = "takes other arguments"
        elif name not in called:
            problem = "is no longer called"
        else:
            continue
        raise CheckpointError(
            f"xla_dcp's Trainer does not fit transformers {transformers.__version__}, where "
            f"Trainer.{name} {problem}. Install a transformers from {TESTED}, or a newer xla_dcp"
        )


def require_mixin_first(kind: type, mixin: type) -> None:
    if transformers.Trainer in kind.__mro__[: kind.__mro__.index(mixin)]:
        raise CheckpointError(
            f"put the mixin before the trainer: class {kind.__name__}(CheckpointMixin, SomeTrainer)"
        )


def check_bases(kind: type, mixin: type) -> None:
    if (stock := transformers.Trainer) not in (order := kind.__mro__):
        raise CheckpointError(f"{kind.__name__} must also derive from transformers.Trainer")
    unused = [
        f"{base.__name__}.{name}"
        for place, base in enumerate(order[: order.index(stock)])
        for name in _BYPASSED
        if name in vars(base) and base is not mixin
        if place > order.index(mixin) or name != "_save_checkpoint"
    ]
    if unused:
        warn(
            f"xla_dcp's checkpoints are made without {name_some(unused)}. If that stores anything "
            "that a resumed run needs, add it in checkpoint_state()"
        )


def check_options(options: Mapping[str, Any]) -> None:
    known = {"trusted", "exclude", *inspect.signature(CheckpointManager).parameters}
    known -= {"process_group", "alone", *_SET_BY_ARGUMENTS}
    for name in options:
        if name in _SET_BY_ARGUMENTS:
            raise CheckpointError(
                f"set {_SET_BY_ARGUMENTS[name]} in place of checkpoint_options[{name!r}]"
            )
        if name not in known:
            raise CheckpointError(f"checkpoint_options has {name!r}, but takes {sorted(known)}")


def check_arguments(args: Any) -> None:
    """Before transformers makes a folder or a repository for them."""
    if not os.path.isabs(normalize(args.output_dir)):
        uri = public_uri(args.output_dir)
        raise CheckpointError(f"output_dir must be a local folder; pass checkpoint_uri={uri!r}")
    if args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no":
        raise CheckpointError(
            "xla_dcp's checkpoints cannot be pushed to the Hub; set hub_strategy='end', and "
            "save_model pushes the model"
        )


def check_strategy(trainer: Any) -> None:
    refused = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "XLA's FSDP without xla_fsdp_v2": trainer.is_fsdp_xla_v1_enabled,
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
    }
    for name, is_used in refused.items():
        if is_used:
            raise CheckpointError(
                f"xla_dcp's Trainer does not support {name}; use DDP, FSDP2 or XLA's FSDPv2"
            )
