"""Accidents to a checkpoint's files, and paths that hold none."""

import os
import pickle
import random
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

import xla_dcp
from tests.support.routes import ROUTES, data_files, load_by, raises_by
from tests.support.tensors import assert_same, noise
from xla_dcp import CheckpointNotFoundError, CheckpointWarning, CorruptCheckpointError
from xla_dcp.restoring.opening import open_checkpoint


def state(seed=0):
    return {
        "first": noise((40,), seed=seed),
        "note": f"run {seed}",
        "large": noise((2500, 900), seed=seed),
    }


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ (1 << position % 8)]))


def test_a_flipped_bit_anywhere_in_a_data_file_names_the_file_and_the_key(tmp_path):
    xla_dcp.save(state(), tmp_path)
    choose, keys = random.Random(0), set()
    for path in data_files(tmp_path):
        size = os.path.getsize(path)
        for position in [0, size - 1, *range(1, 4000, 97), *choose.sample(range(size), 10)]:
            flip(path, position)
            with pytest.raises(CorruptCheckpointError, match=os.path.basename(path)) as caught:
                xla_dcp.load(tmp_path)
            keys.add(re.search(r"'(\w+)' is damaged", str(caught.value))[1])
            flip(path, position)
    assert keys == set(state())


def test_a_flipped_bit_anywhere_in_the_index_names_it(tmp_path):
    xla_dcp.save(state(), tmp_path)
    path = tmp_path / ".metadata"
    for position in range(open_checkpoint(tmp_path).footer.tables.start, path.stat().st_size):
        flip(path, position)
        with pytest.raises(CorruptCheckpointError, match=r"\.metadata"):
            xla_dcp.load(tmp_path)
        flip(path, position)


def test_a_truncated_index_is_damage_unless_only_the_stock_part_is_left(tmp_path):
    xla_dcp.save(state(), tmp_path)
    path, stock_length = tmp_path / ".metadata", open_checkpoint(tmp_path).footer.stock.length
    whole = path.read_bytes()
    for length in {*range(0, len(whole), 13), len(whole) - 1} - {stock_length}:
        path.write_bytes(whole[:length])
        with pytest.raises(CorruptCheckpointError, match=r"\.metadata"):
            xla_dcp.load(tmp_path)
    path.write_bytes(whole[:stock_length])
    with pytest.warns(CheckpointWarning, match="without checksums"):
        assert_same(xla_dcp.load(tmp_path), state())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_missing_or_short_file_is_found_before_any_target_changes(tmp_path, route, damage):
    xla_dcp.save(state(), tmp_path)
    path = max(data_files(tmp_path), key=os.path.getsize)
    damage(path)
    target = state(1)
    with raises_by(route, CorruptCheckpointError, f"{os.path.basename(path)} .*; it holds '"):
        load_by(route, target, tmp_path)
    assert_same(target, state(1))


def test_verify_false_skips_the_checksums(tmp_path):
    xla_dcp.save({"t": torch.zeros(100_000, dtype=torch.uint8)}, tmp_path)
    flip(data_files(tmp_path)[0], 50_000)
    assert xla_dcp.load(tmp_path, verify=False)["t"].count_nonzero() == 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_stock_checkpoint_whose_chunks_leave_a_gap_is_refused(tmp_path, route):
    dcp.save({"w": torch.ones(8, 2)}, checkpoint_id=tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.state_dict_metadata["w"].size = torch.Size([10, 2])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with raises_by(route, CorruptCheckpointError, "'w' leave a gap"):
        load_by(route, {"w": torch.zeros(10, 2)}, tmp_path)


def test_a_wrong_path_says_what_is_there_instead(tmp_path):
    with pytest.raises(CheckpointNotFoundError, match=f"no checkpoint at {tmp_path}/x: nothing"):
        xla_dcp.load(tmp_path / "x")
    (tmp_path / "notes.txt").write_text("")
    with pytest.raises(CheckpointNotFoundError, match=r"holds 'notes\.txt'"):
        xla_dcp.load(tmp_path)
    for step in (20, 100):
        xla_dcp.save({"step": step}, tmp_path / str(step))
    with pytest.raises(CheckpointNotFoundError, match=f"steps 20, 100.*{tmp_path}/100"):
        xla_dcp.load(tmp_path)
    os.unlink(tmp_path / "20" / ".metadata")
    with pytest.raises(CheckpointNotFoundError, match="a save that has not finished"):
        xla_dcp.load(tmp_path / "20")


def test_uris_as_people_type_them(tmp_path, monkeypatch, gcs):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my runs" / "été[1]*"
    xla_dcp.save({"step": 1}, "~/my runs/été[1]*/")
    for uri in (
        folder,
        "my runs/été[1]*",
        f"file://{folder}",
        folder.as_uri(),
        folder / ".metadata",
    ):
        assert xla_dcp.load(uri) == {"step": 1}
    xla_dcp.save({"step": 2}, f"{gcs.uri}/été 1/", storage_options=gcs.options)
    for uri in (f"{gcs.uri}/été 1/.metadata", f"{gcs.uri}/été 1".replace("gs://", "gcs://")):
        assert xla_dcp.load(uri, storage_options=gcs.options) == {"step": 2}
