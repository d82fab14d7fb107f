"""The matchers of a scan: a text in any encoding of a body, and a selector on the headers of a batch."""

import gzip
import json
import sys
import unicodedata
import zlib
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from qmgr.api import headers
from qmgr.api.segment import Segment
from qmgr.errors import Corrupt
from qmgr.selector import body_text, compile_selector
from qmgr.selector.body_text import TextFinder, zstd
from qmgr.selector.header_matching import HeaderMatcher
from qmgr.selector.matching import match_messages
from qmgr_channels.envelope import Envelope

TEXT = "Чай зелёный"
DOCUMENT = f"<item>{TEXT}</item>"
ENCODERS = {
    "utf-8": str.encode,
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "json": lambda text: json.dumps(text).encode(),
    "windows-1251": lambda text: text.encode("cp1251"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip members": lambda text: gzip.compress(text.encode()[:12]) + gzip.compress(text.encode()[12:]),
    "zlib": lambda text: zlib.compress(text.encode("cp1251")),
    "zstd": lambda text: zstd.compress(json.dumps(text).encode()),
    "like zlib": lambda text: f"x^2 {text}".encode(),
}


def has_text(body, text, chunk_size=1 << 20):
    finder = TextFinder(text)
    steps = finder.search_body(lambda: (body[start : start + chunk_size] for start in range(0, len(body), chunk_size)))
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        assert not stop.value or finder.select_candidates([body], [0]) == [0]
        return stop.value


@pytest.mark.parametrize("encoding", ENCODERS)
def test_text_is_found_in_each_encoding_and_across_chunks(encoding):
    for chunk_size in (5, 16, 1000):
        assert has_text(ENCODERS[encoding](DOCUMENT), TEXT, chunk_size)
        assert not has_text(ENCODERS[encoding](DOCUMENT.replace("ё", "е")), TEXT, chunk_size)


def test_legacy_letter_does_not_match_part_of_utf8_sequence():
    assert "Р".encode("cp1251") in "чай".encode()
    assert not has_text("чай".encode(), "Р")


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_decompression_is_bounded_and_failure_is_reported(compress, monkeypatch):
    body = compress(bytes(1 << 20) + b"4711")
    assert has_text(body, "4711")
    with pytest.raises(Corrupt, match="cannot be read"):
        has_text(body[: len(body) // 2], "4711")
    monkeypatch.setattr(body_text, "MAX_BODY", 1 << 19)
    with pytest.raises(Corrupt, match="exceeds"):
        has_text(body, "4711")


@pytest.mark.parametrize(
    "text",
    [
        "n = 1",
        "n IS NULL",
        "n <> 1",
        "n LIKE 'ч%'",
        "n > 0.5 OR m",
        "NOT n",
        "TRUE",
        "qmgr_dedupe_key = 'd' AND n = 1",
        "JMSXGroupID IS NULL",
        "JMSCorrelationID = 'c'",
        '"a-b" = 1',
    ],
)
def test_header_matcher_agrees_with_general_evaluation(text):
    selector = compile_selector(text)
    values = [1, 1.0, True, False, None, "чай", b"1", [1], 1 << 63, 1 << 70, Decimal(1), datetime.now(UTC)]
    column = [None, *(headers.encode({"n": value, "a-b": value, "other": [value]}) for value in values)]
    decided_count = 0
    for packed_headers in column:
        segment = Segment([b""], [packed_headers], keys=[None], correlation_ids=["c"], dedupe_keys=["d"])
        envelope = Envelope(bytes(16), 1, "HQ", bytes(8), 1)
        result = HeaderMatcher(selector).match_batch(segment.encode(), 1)
        if result:
            decided_count += 1
            assert result[0] == match_messages(selector, envelope, segment, 1, priority=4, max_cost=1).matched_mask
    assert decided_count >= 8


@pytest.mark.parametrize("literal", ["1", "1.0", "-9223372036854775808", "'1'", "TRUE"])
def test_comparison_with_literal_agrees_with_its_mirror_image(literal):
    values = [0, 1, 2, 1.0, float("nan"), True, False, None, "1", b"1", Decimal(1), -(1 << 63) - 1, 1 << 63, 10**400]
    symbols = {"=": "=", "<>": "<>"} | ({} if literal in ("'1'", "TRUE") else {"<": ">", ">=": "<="})
    for symbol, mirrored_symbol in symbols.items():
        selector, mirror = compile_selector(f"n {symbol} {literal}"), compile_selector(f"{literal} {mirrored_symbol} n")
        for value in values:
            assert selector.evaluate({"n": value}) is mirror.evaluate({"n": value}), (symbol, value)


@pytest.mark.parametrize("text", ["n = 7", "n < 1", "region = 'north-7'"])
def test_header_matcher_makes_one_python_call_for_each_message(text):
    column = [headers.encode({"n": number, "region": f"north-{number}"}) for number in range(1000)]
    content, matcher = Segment([b""] * 1000, column).encode(), HeaderMatcher(compile_selector(text))
    events, previous_profiler = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        matched_mask, _ = matcher.match_batch(content, (1 << 1000) - 1)
    finally:
        sys.setprofile(previous_profiler)
    assert matched_mask.bit_count() == 1
    assert events.count("call") < 1500
