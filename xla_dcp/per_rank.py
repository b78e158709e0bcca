"""The marker for a value that differs from rank to rank."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar

from xla_dcp.errors import CheckpointError

T = TypeVar("T")
OnResize = Literal["error", "skip", "all"]


class PerRank(Generic[T]):
    """Each rank saves its own `value`, and gets its own back.

    `value` may have `state_dict` and `load_state_dict`, as a data loader does. `on_resize` says
    what a restore on another number of ranks does: "error" raises, "skip" leaves `value` as it is,
    and "all" leaves it too but puts every saved rank's value in `values`, by rank.
    """

    def __init__(self, value: T, *, on_resize: OnResize = "error") -> None:
        if on_resize not in ("error", "skip", "all"):
            raise CheckpointError(f"on_resize is 'error', 'skip' or 'all', not {on_resize!r}")
        self._own = [value]
        self.on_resize = on_resize
        self.values: dict[int, T] | None = None

    @property
    def value(self) -> T:
        if not self._own:
            raise CheckpointError(
                "this PerRank was saved on another number of ranks, so it has no value for this "
                "one; pick from its .values"
            )
        return self._own[0]

    @value.setter
    def value(self, value: T) -> None:
        self._own = [value]

    def __repr__(self) -> str:
        return f"PerRank({self._own[0]!r})" if self._own else f"PerRank(values={self.values!r})"


def from_other_ranks(values: dict[int, T]) -> PerRank[T]:
    """A holder of the saved ranks' values, none of which is this rank's."""
    holder = PerRank(next(iter(values.values())), on_resize="all")
    holder._own, holder.values = [], values
    return holder
