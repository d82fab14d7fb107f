"""Tests of line splitting for `--lines`."""

from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmgr.cli.lines import read_lines
from qmgr.errors import BadRequest, TooLarge


class ChunkedReader:
    def __init__(self, chunks):
        self.chunks = iter(chunks)

    def read1(self, size):
        return next(self.chunks, b"")


def read_numbered_lines(file, limit=100):
    return [pair for lines in read_lines(file, limit) for pair in enumerate(lines.lines, lines.first)]


@given(st.lists(st.lists(st.sampled_from([b"a", b"\n", b"\r"]), min_size=1, max_size=4).map(b"".join), max_size=8))
def test_lines_and_numbers_are_independent_of_chunk_boundaries(chunks):
    assert read_numbered_lines(ChunkedReader(chunks)) == list(enumerate(b"".join(chunks).splitlines(), 1))


def test_byte_order_mark_is_stripped_only_at_start():
    assert read_numbered_lines(ChunkedReader([b"\xef", b"\xbb\xbfa\r\n", b"\xef\xbb\xbfb"])) == [
        (1, b"a"),
        (2, b"\xef\xbb\xbfb"),
    ]


def test_utf16_is_rejected():
    with pytest.raises(BadRequest, match="UTF-16"):
        read_numbered_lines(BytesIO("a\nb\n".encode("utf-16")))


def test_unterminated_line_is_rejected_at_size_limit():
    with pytest.raises(TooLarge, match="Line 1 "):
        read_numbered_lines(ChunkedReader(iter(lambda: b"x" * 30, None)))


def test_lines_before_oversized_line_are_yielded():
    lines = read_lines(BytesIO(b"a\nb\n" + b"x" * 101 + b"\nc\n"), 100)
    assert next(lines).lines == [b"a", b"b"]
    with pytest.raises(TooLarge, match="Line 3 "):
        next(lines)
