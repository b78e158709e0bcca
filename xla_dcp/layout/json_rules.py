"""Rules from a JSON file."""

from dataclasses import MISSING, fields
from typing import Any

from xla_dcp import limits
from xla_dcp.errors import CheckpointError, MalformedError, name_some
from xla_dcp.foreign.strict_json import parse_json
from xla_dcp.layout.rules import Concat, Rename, Resize, Rule, Split, Stack, Transpose, Unstack

_KINDS: dict[str, Any] = {
    kind.__name__.lower(): kind
    for kind in (Concat, Split, Stack, Unstack, Transpose, Resize, Rename)
}
_EXAMPLE = '[{"rule": "Transpose", "name": "c_attn.weight"}]'


def parse_rules(data: bytes, where: str) -> list[Rule]:
    if len(data) > limits.MAX_RULES_BYTES:
        raise CheckpointError(f"{where} is over the limit of {limits.MAX_RULES_BYTES} bytes")
    try:
        items = parse_json(data)
    except MalformedError as error:
        raise CheckpointError(f"{where} cannot be read: {error}") from None
    if not (isinstance(items, list) and items and all(isinstance(x, dict) for x in items)):
        raise CheckpointError(f"{where} must hold a list of rules, such as {_EXAMPLE}")
    rules = []
    for number, item in enumerate(items, 1):
        try:
            rules.append(_rule(item))
        except CheckpointError as error:
            raise CheckpointError(f"rule {number} of {where}: {error}") from None
    return rules


def _rule(arguments: dict[str, Any]) -> Rule:
    if (kind := _KINDS.get(str(arguments.pop("rule", None)).lower())) is None:
        raise CheckpointError(f'"rule" must be one of {", ".join(map(str.title, _KINDS))}')
    takes = {field.name: field.default is MISSING for field in fields(kind)}
    if odd := [name for name in arguments if name not in takes]:
        raise CheckpointError(f"{kind.__name__} takes {name_some(takes)}, not {name_some(odd)}")
    if lacking := [
        name for name, is_needed in takes.items() if is_needed and name not in arguments
    ]:
        raise CheckpointError(f"{kind.__name__} needs {name_some(lacking)}")
    rule: Rule = kind(**arguments)
    return rule
