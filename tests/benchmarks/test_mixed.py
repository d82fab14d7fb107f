"""Tests of the messages of a mixed load, and of the check of their attributes."""

import pytest

from benchmarks.bodies import BodyGenerator, Load
from benchmarks.errors import BenchmarkError
from benchmarks.mixed import MESSAGE_CLASSES, build_attributes, check_attributes


def generate_bodies(count, partition_count=1):
    return list(BodyGenerator(Load(count, partition_count=partition_count, mixed=True)).iter_bodies())


def test_each_message_has_own_size_dedupe_key_and_ttl():
    bodies = generate_bodies(600)
    classes, dedupe_keys, headers, ttls = zip(*map(build_attributes, bodies), strict=True)
    sizes = sorted(map(len, bodies))
    assert 200 <= sizes[0] < 250 and 1950 < sizes[-1] <= 2000
    assert classes == MESSAGE_CLASSES * 200
    assert len(set(dedupe_keys)) == len(set(ttls)) == 600
    assert min(ttls) >= 3600
    assert set(map(len, headers)) == {3}


def test_classes_alternate_across_callers():
    assert tuple(build_attributes(body)[0] for body in generate_bodies(300, 64)) == MESSAGE_CLASSES * 100


def test_two_runs_share_no_dedupe_key():
    assert len({build_attributes(body)[1] for body in generate_bodies(50) + generate_bodies(50)}) == 100


@pytest.mark.parametrize(
    "change", [{"message_class": "price"}, {"dedupe_key": None}, {"headers": {"format": "binary", "shop": "SHOP0"}}]
)
def test_check_allows_added_header_but_no_changed_attribute(change):
    (body,) = generate_bodies(1)
    message_class, dedupe_key, headers, _ = build_attributes(body)
    received_attributes = {
        "message_class": message_class,
        "dedupe_key": dedupe_key,
        "headers": headers | {"x-broker": "1"},
    }
    check_attributes(body, **received_attributes)
    with pytest.raises(BenchmarkError, match="A message has the class, dedupe key and headers"):
        check_attributes(body, **received_attributes | change)
