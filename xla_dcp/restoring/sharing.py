"""Read once: the ranks agree on who reads what, and meet to pass it on."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from xla_dcp.format.checkpoint import Checkpoint
from xla_dcp.format.chunks import Integers
from xla_dcp.format.index import NativeCheckpoint
from xla_dcp.options import ReadOptions
from xla_dcp.parallel import can_start_threads
from xla_dcp.ranks.calls import Ranks
from xla_dcp.ranks.interrupts import uninterrupted
from xla_dcp.ranks.swapping import Swap
from xla_dcp.transfer.budget import ReadBudget
from xla_dcp.transfer.feed import Sharing
from xla_dcp.transfer.owners import Stripes
from xla_dcp.transfer.parts import ranges_of
from xla_dcp.transfer.reading import Located

_LOG = logging.getLogger("xla_dcp")
_BATCHES_IN_STAGING = 6


@contextmanager
def sharing_reads(
    ranks: Ranks | None,
    checkpoint: Checkpoint,
    wanted: Sequence[Located],
    budget: ReadBudget,
    options: ReadOptions,
) -> Iterator[Sharing | None]:
    """None where each rank reads for itself: some rank asks for that, or there is no gain."""
    is_asked = budget.is_remote if options.read_once is None else options.read_once
    if ranks is None or ranks.size == 1 or ranks.anyone(not (is_asked and can_start_threads())):
        yield None
        return
    stripes = stripes_of(checkpoint, ranks.size)
    rows = [one[:3] for x in wanted for one in ranges_of("", x.chunks, x.parts)]
    demand = stripes.demand(np.array(rows, np.int64).reshape(-1, 3))
    asked = checkpoint.origin, demand, budget.batch_bytes
    owners, group_bytes = ranks.decide(asked, partial(_decide, stripes))
    swap = None
    try:
        if owners is not None:
            with uninterrupted():
                swap = _meet(ranks)
        if owners is None or ranks.anyone(swap is None) or swap is None:
            yield None
            return
        groups = groups_of(checkpoint, group_bytes)
        yield Sharing(swap, lambda rows: owners[stripes.of(rows)], groups)
        ranks.check()  # Closing a connection earlier could cut off what is still on its way.
    except BaseException:
        if swap is not None:
            swap.hang_up()
        raise


def stripes_of(checkpoint: Checkpoint, ranks: int) -> Stripes:
    sizes = [file.size for file in checkpoint.files]
    return Stripes(sizes, ranks, is_interleaved=isinstance(checkpoint.stored, NativeCheckpoint))


def groups_of(checkpoint: Checkpoint, group_bytes: int) -> dict[str, int]:
    """Neighbouring keys, of about `group_bytes` in all. A larger tensor is a group of its own."""
    groups, number, used, last = {}, 0, 0, None
    for key, entry in checkpoint.entries.items():
        is_kin = (kin := checkpoint.kin.get(key)) is not None and kin == last
        if used + entry.nbytes > group_bytes * (_BATCHES_IN_STAGING if is_kin else 1):
            number, used = number + 1, 0
        groups[key], used, last = number, used + entry.nbytes, kin
    return groups


def _decide(stripes: Stripes, asked: list[tuple[str, bytes, int]]) -> tuple[Integers | None, int]:
    origins, demands, sizes = zip(*asked, strict=True)
    return stripes.choose_owners(demands) if len(set(origins)) == 1 else None, min(sizes)


def _meet(ranks: Ranks) -> Swap | None:
    try:
        return Swap(ranks.new_gloo("reads"))
    except RuntimeError as error:
        _LOG.warning("the ranks cannot share their reads, so each makes its own: %s", error)
        return None
