"""Which saved weights an optimizer's state belongs to, where the checkpoint has not noted it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from xla_dcp.geometry.boxes import Shape
from xla_dcp.state.names import WRAPPERS_AND_DDP, unwrapped


def keys_by_name(names: Sequence[str], keys: Iterable[str]) -> list[list[str]]:
    """Names are within a module, so find the module: the first prefix under which most are."""
    wanted = {unwrapped(name, WRAPPERS_AND_DDP) for name in names}
    found: dict[tuple[str, str], str] = {}
    for key in keys:
        parts = unwrapped(key, WRAPPERS_AND_DDP).split(".")
        for cut in range(len(parts)):
            if (name := ".".join(parts[cut:])) in wanted:
                found.setdefault((".".join(parts[:cut]), name), key)
    counts = Counter(prefix for prefix, _ in found)
    module = max(counts, key=counts.__getitem__, default="")
    own = (found.get((module, unwrapped(name, WRAPPERS_AND_DDP))) for name in names)
    return [[key] if key else [] for key in own]


def keys_by_shape(
    groups: Sequence[Sequence[Shape | None]], weights: Mapping[str, Shape]
) -> list[str] | None:
    """For groups that list their parameters in a module's order. None unless just one way fits.

    A shape of None fits any weight.
    """
    keys: list[str] = []
    for shapes in groups:
        earliest = _fit(shapes, weights.items())
        latest = _fit(shapes[::-1], reversed(list(weights.items())))
        if len(earliest) < len(shapes) or earliest != latest[::-1]:
            return None
        keys += earliest
    return keys if len(set(keys)) == len(keys) else None


def _fit(shapes: Sequence[Shape | None], weights: Iterable[tuple[str, Shape]]) -> list[str]:
    keys: list[str] = []
    for key, shape in weights:
        if len(keys) < len(shapes) and shapes[len(keys)] in (shape, None):
            keys.append(key)
    return keys
