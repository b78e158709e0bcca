"""The rules. Each turns some named mosaics into others, and knows its own opposite."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xla_dcp import limits
from xla_dcp.errors import CheckpointError, name_some
from xla_dcp.geometry import mosaics
from xla_dcp.geometry.mosaics import Mosaic, spliced, swapped
from xla_dcp.layout.patterns import Match, Pattern
from xla_dcp.layout.table import Item, MisfitError, Table
from xla_dcp.state.names import unwrapped

Partial = tuple[int | None, ...]
"""A shape, as far as it is known."""
Wanted = Callable[[str], Partial | None]
"""The shape that a name must have to fit the state in the end, or None if nothing takes it."""
Change = tuple[list[Item], list[Item]]
"""What goes, and what comes."""


class Rule(ABC):
    """What `layout=` takes a list of."""

    _sources: list[Pattern]
    _targets: list[Pattern]
    _may_idle = False
    _number = ""
    """The placeholder that only one side has."""

    @abstractmethod
    def _changes(self, table: Table, wanted: Wanted) -> Iterator[Change]: ...

    @abstractmethod
    def _before(self, shapes: Sequence[Partial | None], known: Partial) -> Partial | None:
        """What a source must be, given its targets. `known` is one of `shapes`."""

    @abstractmethod
    def _reversed(self) -> Rule: ...

    def _names_after(self, match: Match) -> list[str]:
        fields = {self._number: "0"} | match.fields
        return [target.fill(match.prefix, fields) for target in self._targets]

    def _set_up(self, sources: Any, targets: Any, *, counted: str = "", **numbers: Any) -> None:
        """`counted` is the name that has one placeholder more than the other."""
        try:
            old, new = ([Pattern(name) for name in names] for names in (sources, targets))
            every = [one.fields for one in (*old, *new)]
            extra = frozenset.union(*every) - frozenset.intersection(*every)
            if not counted and extra:
                raise CheckpointError("all of its names must have the same placeholders")
            if counted and (len(extra) != 1 or not extra <= Pattern(counted).fields):
                raise CheckpointError(
                    f"{counted!r} must have the other name's placeholders and one more, which "
                    "counts, as {i} does in 'layers.{i}.{rest}'"
                )
            number = min(extra, default="")
            old = [Pattern(one.text, number) for one in old]
            integers = {name: _integer(name, value) for name, value in numbers.items()}
        except CheckpointError as error:
            raise CheckpointError(f"{self!r}: {error}") from None
        vars(self).update(integers, _sources=old, _targets=new, _number=number)

    def _take_list(self, field: str) -> None:
        names, sizes = vars(self)[field], vars(self)["sizes"]
        if (
            not isinstance(names, list | tuple)
            or not names
            or len(set(map(repr, names))) < len(names)
        ):
            raise CheckpointError(f"{self!r}: {field} must be a list of different names")
        if sizes is not None:
            if not isinstance(sizes, list | tuple) or len(sizes) != len(names):
                raise CheckpointError(f"{self!r}: sizes must be a list with one for each name")
            sizes = tuple(_integer(f"{self!r}: each size", size, least=0) for size in sizes)
        vars(self).update({field: tuple(names), "sizes": sizes})


@dataclass(frozen=True)
class Concat(Rule):
    """Join tensors along `dim`, as `torch.cat` does.

        Concat(["q.weight", "k.weight", "v.weight"], "qkv.weight", dim=0)

    `sizes` are the sources' lengths along `dim`. They are checked, and `reverse` passes them on.
    """

    sources: Sequence[str]
    target: str
    dim: int = 0
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._take_list("sources")
        self._set_up(self.sources, [self.target], dim=self.dim)

    def _changes(self, table: Table, wanted: Wanted) -> Iterator[Change]:
        groups: dict[Hashable, tuple[Match, list[Item | None]]] = {}
        for position, pattern in enumerate(self._sources):
            for item, match in table.matching(pattern):
                empty: list[Item | None] = [None] * len(self._sources)
                groups.setdefault(_group(match), (match, empty))[1][position] = item
        for match, found in groups.values():
            parts = [item for item in found if item]
            if len(parts) < len(found):
                lacking = self._sources[found.index(None)].fill(*match)
                raise MisfitError(f"there is {parts[0].name!r}, but no {lacking!r}")
            dim = _dimension(self.dim, parts[0])
            _require_alike(parts, dim)
            lengths = [part.mosaic.shape[dim] for part in parts]
            if self.sizes is not None and list(self.sizes) != lengths:
                raise MisfitError(f"{parts[0].name!r} and the others have the sizes {lengths}")
            joined = mosaics.concat([part.mosaic for part in parts], dim)
            yield parts, [_joined(parts, self._names_after(match)[0], joined)]

    def _before(self, shapes: Sequence[Partial | None], known: Partial) -> Partial | None:
        return spliced(known, self.dim % len(known), 1, None) if known else None

    def _reversed(self) -> Rule:
        return Split(self.target, self.sources, self.dim, self.sizes)


@dataclass(frozen=True)
class Split(Rule):
    """Cut a tensor along `dim`, as `torch.split` does.

        Split("qkv.weight", ["q.weight", "k.weight", "v.weight"], dim=0)

    Without `sizes`, the parts are as long as the tensors of the state that they go to.
    """

    source: str
    targets: Sequence[str]
    dim: int = 0
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._take_list("targets")
        self._set_up([self.source], self.targets, dim=self.dim)

    def _changes(self, table: Table, wanted: Wanted) -> Iterator[Change]:
        found, is_used = list(table.matching(self._sources[0])), False
        for item, match in found:
            names, dim = self._names_after(match), _dimension(self.dim, item)
            if (sizes := self._sizes(item, dim, names, wanted)) is not None:
                parts, is_used = (
                    zip(names, mosaics.split(item.mosaic, sizes, dim), strict=True),
                    True,
                )
                yield [item], [_part(item, n, *part) for n, part in enumerate(parts)]
        if found and not is_used:
            names = self._names_after(found[0][1])
            raise MisfitError(f"no state has {name_some(names)} to tell their sizes; give sizes=")

    def _sizes(self, item: Item, dim: int, names: list[str], wanted: Wanted) -> list[int] | None:
        """None for a tensor that the state has no use for, such as another model's."""
        whole, given = item.mosaic.shape, list[int | None](self.sizes or ())
        if self.sizes is None:
            if (shapes := list(map(wanted, names))).count(None) == len(shapes):
                return None
            given = [x[dim] if x is not None and len(x) == len(whole) else None for x in shapes]
        if given.count(None) > 1:
            raise MisfitError(f"the state does not tell how to cut {item}; give sizes=")
        rest = max(0, whole[dim] - sum(filter(None, given)))
        if sum(sizes := [rest if size is None else size for size in given]) != whole[dim]:
            raise MisfitError(
                f"the sizes {sizes} of {name_some(names)} do not add up to dim {dim} of {item}"
            )
        return sizes

    def _before(self, shapes: Sequence[Partial | None], known: Partial) -> Partial | None:
        if not known:
            return None
        dim = self.dim % len(known)
        told = [x[dim] if x and len(x) == len(known) else None for x in shapes]
        sizes: Sequence[int | None] = told if self.sizes is None else self.sizes
        return spliced(known, dim, 1, None if None in sizes else sum(filter(None, sizes)))

    def _reversed(self) -> Rule:
        return Concat(self.targets, self.source, self.dim, self.sizes)


@dataclass(frozen=True)
class Stack(Rule):
    """Stack numbered tensors along a new dimension, as `torch.stack` does.

        Stack("layers.{i}.{rest}", "layers.{rest}", dim=0)

    The placeholder that the target lacks counts from 0, without gaps.
    """

    source: str
    target: str
    dim: int = 0

    def __post_init__(self) -> None:
        self._set_up([self.source], [self.target], counted=self.source, dim=self.dim)

    def _changes(self, table: Table, wanted: Wanted) -> Iterator[Change]:
        groups: dict[Hashable, tuple[Match, dict[int, Item]]] = {}
        for item, match in table.matching(self._sources[0]):
            number = int(match.fields.pop(self._number))
            groups.setdefault(_group(match), (match, {}))[1][number] = item
        for match, found in groups.values():
            if gaps := [str(n) for n in range(len(found)) if n not in found]:
                lacking = self._sources[0].fill(
                    match.prefix, match.fields | {self._number: gaps[0]}
                )
                raise MisfitError(f"there is {found[max(found)].name!r}, but no {lacking!r}")
            parts = [found[n] for n in range(len(found))]
            _require_alike(parts)
            joined = mosaics.stack(
                [x.mosaic for x in parts], _dimension(self.dim, parts[0], more=1)
            )
            yield parts, [_joined(parts, self._names_after(match)[0], joined)]

    def _before(self, shapes: Sequence[Partial | None], known: Partial) -> Partial | None:
        return spliced(known, self.dim % len(known), 1) if known else None

    def _reversed(self) -> Rule:
        return Unstack(self.target, self.source, self.dim)


@dataclass(frozen=True)
class Unstack(Rule):
    """Take a tensor apart along `dim`, as `torch.unbind` does.

        Unstack("layers.{rest}", "layers.{i}.{rest}", dim=0)

    The placeholder that the source lacks counts from 0.
    """

    source: str
    target: str
    dim: int = 0

    def __post_init__(self) -> None:
        self._set_up([self.source], [self.target], counted=self.target, dim=self.dim)

    def _changes(self, table: Table, wanted: Wanted) -> Iterator[Change]:
        found, starts = list(table.matching(self._sources[0])), dict[str, tuple[int, ...]]()
        table.reserve(sum(item.mosaic.shape[_dimension(self.dim, item)] for item, _ in found))
        for item, (prefix, fields) in sorted(found, key=lambda one: one[0].place):
            start, parts = starts.setdefault(prefix, item.place), []
            for n, mosaic in enumerate(mosaics.unstack(item.mosaic, _dimension(self.dim, item))):
                name = self._targets[0].fill(prefix, fields | {self._number: str(n)})
                parts.append(Item(name, mosaic, item.kind, (*start, n, *item.place), item.first))
            yield [item], parts

    def _before(self, shapes: Sequence[Partial | None], known: Partial) -> Partial | None:
        return spliced(known, self.dim % (len(known) + 1), 0, None)

    def _reversed(self) -> Rule:
        return Stack(self.target, self.source, self.dim)


@dataclass(frozen=True)
class Transpose(Rule):
    """Swap two dimensions, as `torch.transpose` does: `Transpose("c_attn.weight", 0, 1)`."""

    name: str
    dim0: int = 0
    dim1: int = 1

    def __post_init__(self) -> None:
        self._set_up([self.name], [self.name], dim0=self.dim0, dim1=self.dim1)

    def _changes(self, table: Table, wanted: Wanted) -> Iterator[Change]:
        for item, _ in table.matching(self._sources[0]):
            dims = _dimension(self.dim0, item), _dimension(self.dim1, item)
            yield [item], [replace(item, mosaic=mosaics.transpose(item.mosaic, *dims))]

    def _before(self, shapes: Sequence[Partial | None], known: Partial) -> Partial | None:
        return swapped(known, self.dim0 % len(known), self.dim1 % len(known)) if known else None

    def _reversed(self) -> Rule:
        return Transpose(self.name, self.dim1, self.dim0)


@dataclass(frozen=True)
class Resize(Rule):
    """Restore the overlap into a tensor of another size: `Resize("embed.weight")`.

    The rest of a weight stays as it is, and that of a moment is zero. The new shape is the state's,
    or has `size` along `dim`, which is then 0 unless given. Only `shrink=True` lets values be cut.
    """

    name: str
    dim: int | None = None
    size: int | None = None
    shrink: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.shrink, bool):
            raise CheckpointError(f"{self!r}: shrink must be True or False")
        if self.size is not None:
            size = _integer(f"{self!r}: size", self.size, least=0)
            vars(self).update(size=size, dim=0 if self.dim is None else self.dim)
        numbers: dict[str, Any] = {} if self.dim is None else {"dim": self.dim}
        self._set_up([self.name], [self.name], **numbers)

    def _changes(self, table: Table, wanted: Wanted) -> Iterator[Change]:
        found = dict.fromkeys(item for item, _ in table.matching(self._sources[0]))
        shapes = {item: shape for item in found if (shape := self._shape(item, wanted)) is not None}
        if found and not (shapes or self._may_idle):
            raise MisfitError(
                f"no state has {next(iter(found)).name!r} to tell its size; give size="
            )
        for item, shape in list(shapes.items()):
            # A head that was tied to the embedding grows with it, unless the state says otherwise.
            for twin in table.twins(item):
                if twin not in found and wanted(twin.name) in (None, shape):
                    shapes[twin] = shape
        for item, shape in shapes.items():
            if not self.shrink and any(map(operator.lt, shape, item.mosaic.shape)):
                raise MisfitError(
                    f"{item} would shrink to {list(shape)}; allow it with shrink=True"
                )
            if math.prod(shape) > limits.MAX_ELEMENTS:
                raise MisfitError(f"{item} cannot grow to {list(shape)}")
            is_same = shape == item.mosaic.shape
            yield (
                [item],
                [item if is_same else replace(item, mosaic=mosaics.resize(item.mosaic, shape))],
            )

    def _shape(self, item: Item, wanted: Wanted) -> tuple[int, ...] | None:
        old = item.mosaic.shape
        dims = range(len(old)) if self.dim is None else [_dimension(self.dim, item)]
        if self.size is not None:
            return spliced(old, dims[0], 1, self.size)
        if (new := wanted(item.name)) is None:
            return None
        if len(new) != len(old):
            raise MisfitError(f"{item} has {len(new)} dimensions in the state")
        pairs = enumerate(zip(old, new, strict=True))
        return tuple(a if b is None or dim not in dims else b for dim, (a, b) in pairs)

    def _before(self, shapes: Sequence[Partial | None], known: Partial) -> Partial | None:
        if self.dim is None or not known:
            return (None,) * len(known)
        return spliced(known, self.dim % len(known), 1, None)

    def _reversed(self) -> Rule:
        raise CheckpointError(
            f"{self!r} cannot be reversed without loss; reverse the other rules, and add a Resize "
            "of your own with shrink=True"
        )


@dataclass(frozen=True)
class Rename(Rule):
    """Give tensors another name: `Rename("mlp.w1.{kind}", "mlp.gate.{kind}")`."""

    source: str
    target: str

    def __post_init__(self) -> None:
        self._set_up([self.source], [self.target])

    def _changes(self, table: Table, wanted: Wanted) -> Iterator[Change]:
        for item, match in table.matching(self._sources[0]):
            yield [item], [replace(item, name=self._names_after(match)[0])]

    def _before(self, shapes: Sequence[Partial | None], known: Partial) -> Partial | None:
        return known

    def _reversed(self) -> Rule:
        return Rename(self.target, self.source)


Layout = Rule | Iterable[Rule] | None


def reverse(rules: Layout) -> list[Rule]:
    """The rules that lead back. A `Resize` has none, since going back would lose values."""
    return [rule._reversed() for rule in reversed(rules_of(rules))]


def rules_of(layout: Layout) -> list[Rule]:
    is_list = isinstance(layout, Iterable) and not isinstance(layout, str | set | frozenset)
    rules: list[Any] = [] if layout is None else list(layout) if is_list else [layout]  # type: ignore[arg-type]
    if odd := [rule for rule in rules if not isinstance(rule, Rule)]:
        raise CheckpointError(f"layout= takes a list of rules from xla_dcp.layout, not {odd[0]!r}")
    return rules


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise CheckpointError(f"{name} must be an integer, not {value!r}")
    if least is not None and value < least:
        raise CheckpointError(f"{name} must be at least {least}")
    return operator.index(value)


def _dimension(dim: int, item: Item, more: int = 0) -> int:
    count = len(item.mosaic.shape) + more
    if not -count <= dim < count <= limits.MAX_DIMENSIONS:
        raise MisfitError(f"dimension {dim} is out of range for {item}")
    return dim % count


def _group(match: Match) -> Hashable:
    return unwrapped(match.prefix), frozenset(match.fields.items())


def _require_alike(parts: Sequence[Item], but_along: int = limits.MAX_DIMENSIONS) -> None:
    first = parts[0]
    for part in parts:
        a, b = first.mosaic.shape, part.mosaic.shape
        if len(a) != len(b) or spliced(a, but_along, 1) != spliced(b, but_along, 1):
            raise MisfitError(f"{first} and {part} cannot be joined")
        if part.kind != first.kind:
            raise MisfitError(f"{first.name!r} is {first.kind}, but {part.name!r} is {part.kind}")


def _joined(parts: Sequence[Item], name: str, mosaic: Mosaic) -> Item:
    return Item(name, mosaic, parts[0].kind, min(part.place for part in parts), parts[0].first)


def _part(whole: Item, number: int, name: str, mosaic: Mosaic) -> Item:
    return Item(name, mosaic, whole.kind, (*whole.place, number), whole.first)
