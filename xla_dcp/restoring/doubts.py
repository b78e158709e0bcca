"""What layout rules could not map for sure. It matters only if those keys are then read."""

from collections.abc import Collection, Iterable, Sequence

from xla_dcp.errors import StateMismatchError, name_some, warn
from xla_dcp.geometry.boxes import Box
from xla_dcp.restoring.reading import Reading

_MAX_FAULTS = 10


class Doubts:
    def __init__(self, stored: Reading) -> None:
        self._stored = stored
        self._refused: dict[str, tuple[str, str]] = {}
        self._alike: dict[str, tuple[str, Sequence[str]]] = {}
        self._cautions: dict[str, str] = {}
        self.reordered: dict[str, str] = {}
        """For each list of parameters that has changed, the key of its optimizer."""

    def refuse(self, keys: Iterable[str], unit: str, why: str) -> None:
        """`unit` is what to leave out, so as to go on without them."""
        self._refused |= dict.fromkeys(keys, (unit, why))

    def require_alike(self, key: str, unit: str, stored_keys: Sequence[str]) -> None:
        self._alike[key] = unit, stored_keys

    def caution(self, keys: Iterable[str], text: str) -> None:
        self._cautions |= dict.fromkeys(keys, text)

    def faults(self, used: Collection[str], *, by_position: bool = True) -> list[tuple[str, str]]:
        """What to leave out, and why. If there is none, this gives the warnings."""
        found = dict(self._refused[key] for key in reversed(self._refused) if key in used)
        alike = [one for key, one in self._alike.items() if key in used]
        texts = self._texts({key for _, keys in alike for key in keys})
        for unit, (first, *others) in alike:
            if odd := next((key for key in others if texts[key] != texts[first]), None):
                values = f"{first!r} is {texts[first][:40]}, but {odd!r} is {texts[odd][:40]}"
                found.setdefault(unit, f"{values}, and their parameters become one")
        cautions = list(dict.fromkeys(x for key, x in self._cautions.items() if key in used))
        if by_position and (keys := {x for key, x in self.reordered.items() if key in used}):
            cautions.append(
                f"layout rules have changed the parameters of {name_some(sorted(keys))}, and its "
                "state dict pairs them by position, in the order of the weights. xla_dcp.restore "
                "pairs them by name if the state has the optimizer itself, and its module"
            )
        for text in () if found else cautions:
            warn(text)
        return sorted(found.items())[:_MAX_FAULTS]

    def settle(self, used: Collection[str], option: str, *, by_position: bool) -> None:
        """Without a state. `option` is what chooses keys, and `by_position` that names get lost."""
        if faults := self.faults(used, by_position=by_position):
            unit, why = faults[0]
            raise StateMismatchError(f"{why}; use {option} to leave out {unit!r}, or its optimizer")

    def _texts(self, keys: Collection[str]) -> dict[str, str]:
        entries = [self._stored.checkpoint.entries[key] for key in keys]
        scalars = [(entry, Box.whole(entry.shape)) for entry in entries if entry.is_tensor]
        others = [(entry, Box.whole(entry.shape)) for entry in entries if not entry.is_tensor]
        values = [x.item() for x in self._stored.tensors(scalars)] if scalars else []
        values += self._stored.values(others)
        return {e.key: repr(x) for (e, _), x in zip(scalars + others, values, strict=True)}
