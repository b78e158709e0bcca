"""Each fast path against counting cells in a plain array."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from xla_dcp.geometry.boxes import Box, merge_adjacent, row_major_strides
from xla_dcp.geometry.coverage import coverage_fault
from xla_dcp.geometry.cutting import cut_into_bands, cut_into_chunks, cut_into_slabs, span
from xla_dcp.geometry.ranges import merge_ranges
from xla_dcp.geometry.sharing import portions

shapes = st.lists(st.integers(1, 9), min_size=1, max_size=4).map(tuple)


def counts(shape, boxes):
    cells = np.zeros(shape, int)
    for box in boxes:
        cells[box.within(Box.whole(shape))] += 1
    return cells


def fault_of(shape, boxes):
    starts, sizes = (np.array([box[part] for box in boxes], np.int64) for part in (0, 1))
    return coverage_fault(shape, starts.reshape(-1, len(shape)), sizes.reshape(-1, len(shape)))


def tiling(data, box, depth=4):
    dim = data.draw(st.integers(0, len(box.size) - 1))
    if not depth or box.size[dim] == 1:
        return [box]
    at = data.draw(st.integers(1, box.size[dim] - 1))
    halves = box.narrow(dim, 0, at), box.narrow(dim, at, box.size[dim])
    return [part for half in halves for part in tiling(data, half, depth - 1)]


@settings(max_examples=300)
@given(shapes, st.data())
def test_coverage_accepts_exactly_the_tilings(shape, data):
    boxes = tiling(data, Box.whole(shape))
    assert fault_of(shape, boxes) is None
    # Moving a box keeps the total volume, so only the finer check can notice.
    moved = boxes.pop(data.draw(st.integers(0, len(boxes) - 1)))
    assert "gap" in fault_of(shape, boxes)
    start = [data.draw(st.integers(0, n - size)) for n, size in zip(shape, moved.size, strict=True)]
    boxes.append(Box(tuple(start), moved.size))
    assert (fault_of(shape, boxes) is None) == (counts(shape, boxes) == 1).all()


@given(shapes, st.data())
def test_merging_keeps_the_cells(shape, data):
    boxes = [box for box in tiling(data, Box.whole(shape)) if data.draw(st.booleans())]
    merged = merge_adjacent(boxes)
    assert len(merged) <= len(boxes)
    assert (counts(shape, merged) == counts(shape, boxes)).all()


def test_a_regular_grid_merges_into_one_box():
    boxes = [Box((2 * a, 3 * b), (2, 3)) for a, b in itertools.product(range(4), range(2))]
    assert merge_adjacent(boxes) == [Box.whole((8, 6))]


@given(shapes, st.integers(1, 50))
def test_bands_and_slabs_tile_a_box_within_their_limit(shape, limit):
    strides = row_major_strides(shape[::-1])[::-1]
    bands = list(cut_into_bands(Box.whole(shape), limit))
    slabs = list(cut_into_slabs(Box.whole(shape), strides, limit))
    assert (counts(shape, bands) == 1).all()
    assert (counts(shape, slabs) == 1).all()
    assert max(band.volume for band in bands) <= limit
    assert max(span(slab.size, strides) for slab in slabs) <= limit


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([1, 4, 16]))
def test_chunks_tile_a_box_within_their_limit(rows, columns, itemsize):
    chunks, block = cut_into_chunks(Box.whole((rows, columns)), itemsize, 4 << 20)
    assert fault_of((rows, columns), chunks) is None
    assert max(chunk.volume for chunk in chunks) * itemsize <= 4 << 20
    assert block * len({chunk.start[1] for chunk in chunks}) <= 1 << 20


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=20), st.integers(1, 40))
def test_portions_give_each_row_to_one_holder_and_are_even(rows, holders):
    row_bytes, owners, loads = 1000, [np.zeros(n, int) for n in rows], []
    for position in range(holders):
        own = portions([n * row_bytes for n in rows], position, holders)
        boxes = [p.of_box(Box.whole([n]), holders) for p, n in zip(own, rows, strict=True)]
        for cells, box in zip(owners, boxes, strict=True):
            cells[box.within(Box.whole(cells.shape)) if box else slice(0)] += 1
        loads.append(sum(box.volume for box in boxes if box) * row_bytes)
    assert all((cells == 1).all() for cells in owners)
    assert max(loads) <= sum(loads) / holders + (1 << 20) + 2 * row_bytes


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 10**6), st.integers(1, 10**5))))
def test_merged_ranges_serve_every_member_once(wanted):
    ranges = [(file, at, at + n, number) for number, (file, at, n) in enumerate(wanted)]
    runs = list(merge_ranges(ranges, 300_000, 50_000))
    assert sorted(member for run in runs for member in run.members) == list(range(len(wanted)))
    for run in runs:
        assert run.stop - run.start <= 300_000
        assert run.waste <= (run.stop - run.start) / 11 + 4096 * len(run.members)
        for file, start, stop, _ in (ranges[member] for member in run.members):
            assert (file, max(start, run.start), min(stop, run.stop)) == (run.file, start, stop)
