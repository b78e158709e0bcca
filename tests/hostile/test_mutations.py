"""Whatever is done to a file, it is read or refused with a CheckpointError."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.hostile.crafting import STRANGERS, steps_of, with_stranger
from tests.hostile.readers import NAMES, make_readers

PATCHES = st.binary(max_size=4) | st.sampled_from([b"\xff" * 8, bytes(8), b"9" * 20, b"-1", b"[]"])
EDITS = st.lists(st.tuples(st.floats(0, 1), PATCHES, st.booleans()), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    return make_readers(tmp_path_factory.mktemp("readers"))


def test_every_reader_accepts_its_sound_samples(readers):
    assert tuple(readers) == NAMES
    for name, reader in readers.items():
        assert all(map(reader.survives, reader.samples)), name


@pytest.mark.parametrize("name", NAMES)
def test_only_a_checkpoint_error_comes_out(readers, name):
    reader, outcomes = readers[name], []

    @settings(max_examples=50)
    @given(st.sampled_from(reader.samples), EDITS)
    def mutate(sample, edits):
        data = bytearray(sample)
        for share, patch, keeps_length in edits:
            at = int(share * len(data))
            data[at : at + (len(patch) if keeps_length else 1)] = patch
        outcomes.append(reader.survives(bytes(data)))

    mutate()
    assert not all(outcomes)


@pytest.mark.parametrize("name", ["record pickle", "stock metadata", "torch pickle", "fsdp"])
def test_nor_does_any_other_when_an_object_of_a_wrong_type_is_put_in_a_pickle(readers, name):
    reader, outcomes = readers[name], []

    @settings(max_examples=100)
    @given(st.sampled_from(reader.samples), st.integers(0, 1 << 16), st.sampled_from(STRANGERS))
    def mutate(sample, position, stranger):
        start = sample.index(b"\x80")
        steps = steps_of(sample[start:])
        changed = with_stranger(steps, position % len(steps), stranger)
        outcomes.append(reader.survives(sample[:start] + changed))

    mutate()
    assert any(outcomes) and not all(outcomes)
