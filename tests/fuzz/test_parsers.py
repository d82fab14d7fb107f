"""The node accepts or rejects any input from a peer or a client, and keeps working. `FuzzHarness` checks that."""

from itertools import pairwise

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qmgr.api import headers
from qmgr_channels import wire
from qmgr_channels.framing import FrameReader
from tests.fuzz import mutation
from tests.fuzz.targets import HEADERS, TARGETS, decode_headers


def create_settings(example_count):
    return settings(
        max_examples=example_count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def create_mutation_strategy(valid_input):
    def create_change_strategy(element_index):
        return st.tuples(
            st.just(element_index),
            st.sampled_from(mutation.list_type_preserving_changes(valid_input, element_index))
            | st.sampled_from(mutation.CHANGES),
        )

    return st.lists(st.sampled_from(range(1000)).flatmap(create_change_strategy), min_size=1, max_size=3)


def create_splice_strategy(data):
    def splice_bytes(offset, deleted_length, inserted_bytes):
        return data[:offset] + inserted_bytes + data[offset + deleted_length :]

    return st.builds(splice_bytes, st.sampled_from(range(len(data))), st.integers(0, 4), st.binary(max_size=6))


@pytest.mark.parametrize("name", TARGETS)
def test_seed_input_is_well_formed(name):
    target = TARGETS[name]
    replies = [bytes(frame[4:]) for frame in target.run_input(target.encode(target.create_valid_input())).frames]
    assert replies
    for reply in replies:
        assert not any(word in reply for word in (b"it was sent", b"is not valid", b"bad_request"))


@pytest.mark.parametrize("name", TARGETS)
@create_settings(30)
@given(data=st.data())
def test_node_tolerates_mutated_values(name, data):
    target = TARGETS[name]
    target.run_input(
        target.encode(
            mutation.mutate(
                target.create_valid_input(), data.draw(create_mutation_strategy(target.create_valid_input()))
            )
        )
    )


@pytest.mark.parametrize("name", TARGETS)
@create_settings(10)
@given(data=st.data())
def test_node_tolerates_corrupt_bytes(name, data):
    target = TARGETS[name]
    target.run_input([data.draw(create_splice_strategy(b"".join(target.encode(target.create_valid_input()))))])


@create_settings(200)
@given(
    create_splice_strategy(headers.encode(HEADERS))
    | st.builds(
        lambda code, text: msgpack.packb({"a": msgpack.ExtType(code, text.encode())}), st.integers(0, 7), st.text()
    )
)
def test_headers_decode_or_raise_corrupt(data):
    decode_headers(data)


@create_settings(100)
@given(st.lists(st.binary(max_size=40)), st.data())
def test_frames_are_independent_of_chunk_boundaries(frames, data):
    stream = b"".join(len(frame).to_bytes(4) + frame for frame in frames)
    split_offsets = sorted(data.draw(st.sets(st.integers(0, len(stream)))) | {0, len(stream)})
    reader = FrameReader(wire.MAX_FIRST_FRAME)
    assert [
        bytes(frame) for start, end in pairwise(split_offsets) for frame in reader.feed(stream[start:end])
    ] == frames


@pytest.mark.parametrize(
    ("name", "element_index", "atom"),
    [
        pytest.param("transfers", 21, 1 << 62, id="hops"),
        pytest.param("transfers", 33, 1 << 62, id="time to live"),
        pytest.param("transfers", 61, 1 << 62, id="copy_id"),
        pytest.param("transfers", 15, bytes(8), id="wrong checksum"),
        pytest.param("mixed-transfers", 29, b"\xff" * 128, id="part beyond the batch"),
        pytest.param("mixed-transfers", 45, 1 << 62, id="age"),
        pytest.param("receipts", 1, b"", id="no batch"),
        pytest.param("receipts", 5, bytes(9000) + b"\x01", id="oversized bitmap"),
        pytest.param("receipts", 7, 1 << 62, id="time past any date"),
    ],
)
def test_node_tolerates_known_extreme_values(name, element_index, atom):
    target = TARGETS[name]
    target.run_input(
        target.encode(mutation.mutate(target.create_valid_input(), [(element_index, mutation.ATOMS.index(atom))]))
    )
