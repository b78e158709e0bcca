"""Fingerprints of tensors' values that do not depend on how they are sharded.

A fingerprint is the sum, modulo 2**64, of each element's bits times an odd factor for each of its
indices. So every rank can sum its own boxes, and a change of any one element always shows.
"""

import os
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from xla_dcp.format.chunks import BITS
from xla_dcp.format.frames import dtype_name
from xla_dcp.geometry.boxes import Box, Shape
from xla_dcp.geometry.cutting import cut_into_bands
from xla_dcp.parallel import map_on_threads
from xla_dcp.tensors.base import Source, fetch_all, fetch_batches, first_of_ties
from xla_dcp.tensors.buffers import Array, ShardBuffer

# Together these stay near the least memory limit.
_FETCH_BYTES, _BAND_ELEMENTS, _MAX_THREADS = 2 << 20, 1 << 16, 4
_THREAD_ELEMENTS = 1 << 22
_MODULUS = 1 << 64


class Share(NamedTuple):
    """What one rank's boxes add to a tensor's fingerprint."""

    kind: str
    shape: Shape
    sums: dict[Box, int]


class Joined(NamedTuple):
    fingerprint: str | None
    """None unless the boxes cover the tensor once."""
    copies_differ: bool


def shares_of(sources: Mapping[str, Source]) -> dict[str, Share]:
    originals = first_of_ties(sources)
    sums: dict[str, dict[Box, int]] = {key: {} for key in originals.values()}
    held = {key: sources[key] for key in sums if sources[key].boxes}
    for batch in fetch_batches(held, _FETCH_BYTES):
        for key, box, total in _sum_boxes(batch):
            sums[key][box] = total
    return {
        key: Share(_kind(source.dtype), source.shape, sums[originals[key]])
        for key, source in sources.items()
    }


def join_shares(shares: Iterable[Share]) -> Joined:
    """Where copies differ, the first counts."""
    first, *others = shares
    sums, differ = dict(first.sums), False
    for share in others:
        is_alike = share[:2] == first[:2]
        differ |= not is_alike
        for box, total in share.sums.items() if is_alike else ():
            differ |= sums.setdefault(box, total) != total
    if sum(box.volume for box in sums) != prod(first.shape):
        return Joined(None, differ)
    text = f"{first.kind} {list(first.shape)} {sum(sums.values()) % _MODULUS}"
    return Joined(xxhash.xxh3_64_hexdigest(text.encode()), differ)


def _kind(dtype: torch.dtype) -> str:
    """Narrow floats count as the float32 that they equal, so an exact cast changes nothing."""
    return "float32" if _as_float32(dtype) is not None else dtype_name(dtype)


@cache
def _as_float32(dtype: torch.dtype) -> Array | None:
    """For a narrow float, the bits of a float32 for each of its own bit patterns."""
    if not dtype.is_floating_point or dtype.itemsize > 2 or dtype_name(dtype).endswith("_x2"):
        return None
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(f"i{dtype.itemsize}")
    return torch.from_numpy(patterns).view(dtype).float().numpy().view(np.uint32)


def _sum_boxes(batch: Mapping[str, Source]) -> list[tuple[str, Box, int]]:
    def work(job: tuple[str, Box, ShardBuffer]) -> tuple[str, Box, int]:
        key, box, buffer = job
        return key, box, _sum_box(buffer, box, batch[key].dtype)

    jobs = [
        (key, box, buffer)
        for key, buffers in fetch_all(batch).items()
        for box, buffer in zip(batch[key].boxes, buffers, strict=True)
    ]
    if sum(box.volume for _, box, _ in jobs) < _THREAD_ELEMENTS:
        return list(map(work, jobs))
    return map_on_threads(work, jobs, min(os.cpu_count() or 1, _MAX_THREADS))


def _sum_box(buffer: ShardBuffer, box: Box, dtype: torch.dtype) -> int:
    room = np.empty(min(_BAND_ELEMENTS, box.volume), BITS[dtype.itemsize])
    factors, total = lru_cache(2 * len(box.size))(_factors), 0
    for band in cut_into_bands(box, _BAND_ELEMENTS):
        buffer.read(band.within(box), room[: band.volume].reshape(band.size))
        sums = _words(room[: band.volume], dtype)
        for dim in reversed(range(len(band.size))):
            along = factors(dim, band.start[dim], band.size[dim])
            sums = np.einsum("ij,j->i", sums.reshape(-1, len(along)), along)
        total += int(sums[0])
    # A bfloat16 is the upper half of a float32.
    return (total << 16 if dtype == torch.bfloat16 else total) % _MODULUS


def _words(elements: Array, dtype: torch.dtype) -> Array:
    words = elements.view(f"u{min(dtype.itemsize, 8)}")
    if dtype != torch.bfloat16 and (table := _as_float32(dtype)) is not None:
        return table.take(words)
    if dtype.itemsize >= 8:
        # Changes to the top bit alone, which is a sign, would cancel in pairs.
        words = words ^ (words >> np.uint64(32))
    return words[::2] + _mixed(words[1::2]) if dtype.itemsize == 16 else words


def _factors(dim: int, start: int, size: int) -> Array:
    indices = np.arange(start, start + size, dtype=np.uint64)
    return _mixed(indices + np.uint64((dim + 1) << 56)) | np.uint64(1)


def _mixed(words: Array) -> Array:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words
