"""transformers' own weight conversions, as names and layout rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from xla_dcp.errors import CheckpointError
from xla_dcp.geometry.boxes import Shape
from xla_dcp.layout import Concat, Rule, Split, Stack, Transpose

_CUTS = ("Chunk", "Split")
_KNOWN = ("MergeModulelist", "Concatenate", "Transpose", *_CUTS)


@dataclass
class Translation:
    """The rules work on made-up names of one dotted part, which no other key can end with."""

    names: dict[str, str] = field(default_factory=dict)
    """For each saved key that the model has a use for: the model's key, or a name for the rules."""
    rules: list[Rule] = field(default_factory=list)
    results: dict[str, str] = field(default_factory=dict)
    """For each name that the rules leave, the model's key."""
    unused: dict[str, str] = field(default_factory=dict)
    """The other saved keys, and what transformers would call them."""


def translate(model: Any, saved: Mapping[str, Shape]) -> Translation:
    transforms, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [one for one in transforms if isinstance(one, core.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, core.WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    result, prefix = Translation(), model.base_model_prefix
    groups: dict[str, dict[str, list[str]]] = {}
    for key in sorted(saved, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            result.unused[key] = name
        elif pattern is None:
            result.names[key] = name
        else:
            groups.setdefault(name, {}).setdefault(pattern, []).append(key)
    for name, sources in groups.items():
        converter, keys = by_pattern[next(iter(sources))], next(iter(sources.values()))
        fits = saved[keys[0]] == tuple(wanted[name].shape)
        _translate_one(result, converter, name, sources, fits=fits)
    return result


def _translate_one(
    result: Translation, converter: Any, key: str, sources: Mapping[str, list[str]], *, fits: bool
) -> None:
    """`key` is the first that the converter makes, and `fits` whether its source has that shape."""
    patterns, first = converter.source_patterns, next(iter(sources.values()))[0]
    for operation in converter.operations:
        if type(operation).__name__ not in _KNOWN or type(operation).__module__ != core.__name__:
            raise _inexpressible(key, first, operation)
    lists: dict[str, list[str]] = {}
    for number, pattern in enumerate(patterns):
        if pattern not in sources:
            raise CheckpointError(
                f"{key!r} is made from {first!r} and {pattern!r}, which is absent"
            )
        stem = _made_up(key, number)
        lists[stem] = [f"{stem}.{n}" for n in range(len(sources[pattern]))]
        result.names.update(zip(sources[pattern], lists[stem], strict=True))
    keys = [key.replace(converter.target_patterns[0], x) for x in converter.target_patterns]
    for step, operation in enumerate(converter.operations):
        kind, names = type(operation).__name__, [name for own in lists.values() for name in own]
        stem = _made_up(key, f"step {step}")
        if kind == "MergeModulelist" and not step:
            result.rules += [Stack(f"{own}.{{i}}", own, operation.dim) for own in lists]
            lists = {own: [own] for own in lists}
        elif kind == "Concatenate":
            result.rules.append(Concat(names, stem, operation.dim))
            lists = {stem: [stem]}
        elif kind in _CUTS and len(names) == 1 < len(keys):
            lists = {stem: [f"{stem}.{n}" for n in range(len(keys))]}
            result.rules.append(Split(names[0], lists[stem], operation.dim))
        elif kind == "Transpose" and len(names) == 1 and not (step and _checks(operation)):
            if not (fits and _checks(operation)):
                result.rules.append(Transpose(names[0], operation.dim0, operation.dim1))
        else:
            raise _inexpressible(key, first, operation)
    names = [name for own in lists.values() for name in own]
    if len(names) != len(keys):
        raise CheckpointError(f"{len(names)} saved tensors, such as {first!r}, are all for {key!r}")
    result.results.update(zip(names, keys, strict=True))


def _inexpressible(key: str, source: str, operation: object) -> CheckpointError:
    return CheckpointError(
        f"transformers makes {key!r} from {source!r} with {type(operation).__name__}, which no "
        "layout rule can express; use transformers' own from_pretrained and save_pretrained for "
        "this model, and xla_dcp.save and restore to reshard it"
    )


def _checks(transpose: Any) -> bool:
    """Whether it acts only where the shapes differ."""
    return bool(getattr(transpose, "check_dims", False))


def _made_up(key: str, part: object) -> str:
    return f"<{key.replace('.', '/')}: {part}>"
