"""A transformers model whose weights are on meta."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from more_itertools import map_reduce

from xla_dcp.errors import CheckpointError


def as_dtype(dtype: object) -> torch.dtype | None:
    """None for "auto"."""
    found = getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype
    if found in (None, "auto"):
        return None
    if found not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise CheckpointError(f"dtype= takes float16, bfloat16, float32 or float64, not {dtype!r}")
    return found


def named_class(config: Any) -> Any:
    found = (getattr(transformers, name, None) for name in config.architectures or ())
    return next(filter(None, found), None)


def build_empty(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Its buffers are real, since some, such as rotary frequencies, are in no file."""
    make = getattr(model_class, "_from_config", None) or getattr(model_class, "from_config", None)
    if make is None or not isinstance(model_class, type):
        raise CheckpointError(
            f"model_class= takes a model's class or an Auto class, not {model_class!r}"
        )
    with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
        model = make(config, dtype=dtype)
    model.config.dtype = dtype  # transformers 5.3 leaves the old one.
    model.tie_weights()
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and stays_float32(model, key, dtype):
            tensor.data = tensor.data.float()
    return model


def stays_float32(model: Any, key: str, dtype: torch.dtype) -> bool:
    """A model may ask that some weights are never held in half precision."""
    patterns = model._get_dtype_plan(dtype)
    return any(re.search(pattern.replace("*", ".*"), key) for pattern in patterns)


def tied_keys(model: Any) -> list[list[str]]:
    """The keys of each weight that has several. The one that transformers stores comes first."""
    items = model.state_dict(keep_vars=True).items()
    groups = map_reduce(items, lambda item: id(item[1]), lambda item: item[0]).values()
    copies = model.all_tied_weights_keys
    return [sorted(keys, key=copies.__contains__) for keys in groups if len(keys) > 1]


def replace_weight(model: Any, keys: Iterable[str], like: torch.Tensor, device: str) -> None:
    """With one that is blank."""
    weight = torch.nn.Parameter(torch.zeros_like(like, device=device), like.requires_grad)
    for key in keys:
        owner, _, name = key.rpartition(".")
        setattr(model.get_submodule(owner), name, weight)


def initialise(model: Any, keys: Collection[str], seed: int) -> list[str]:
    """Make these weights on the CPU, and return those that `_init_weights` leaves as zeros.

    As in transformers, it makes the buffers again too, which may have lost precision as the model
    was built with a narrow default dtype.
    """
    named, made = model.named_parameters(remove_duplicate=False), []
    for pairs in map_reduce(named, lambda item: id(item[1])).values():
        if all(key in keys for key, _ in pairs):
            replace_weight(model, (key for key, _ in pairs), pairs[0][1], "cpu")
            if (weight := model.get_parameter(pairs[0][0]).data).is_floating_point():
                weight.fill_(torch.nan)
                made.append(pairs[0][0])
    for module in model.modules():
        module._is_hf_initialized = False
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model.initialize_weights()
    unset = [key for key in made if model.get_parameter(key).isnan().any()]
    for key in unset:
        model.get_parameter(key).data.nan_to_num_(0.0)
    return unset
