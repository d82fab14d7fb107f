"""Tests of body generation and the delivery checker."""

import json
import zlib

import pytest

from benchmarks.bodies import BODY_HEADER, BodyGenerator, DeliveryChecker, Load

LOAD = Load(6, size=64, partition_count=2)


def find_first_error(bodies):
    checker = DeliveryChecker(LOAD)
    for body in bodies:
        checker.check_body(body)
    return checker.first_error


def select_bodies(*indexes):
    bodies = list(BodyGenerator(LOAD).iter_bodies())
    return [bodies[index] for index in indexes]


def test_checker_allows_reordering_across_partitions():
    assert find_first_error(select_bodies(1, 3, 5, 0, 2, 4)) == ""


@pytest.mark.parametrize(
    ("indexes", "expected_error"),
    [
        ((0, 1, 4), "Message 2 of partition 0 is out of order: expected message 1."),
        ((0, 1, 1), "Message 0 of partition 1 is a duplicate."),
        ((2, 0), "Message 1 of partition 0 is out of order: expected message 0."),
    ],
)
def test_checker_reports_first_lost_duplicate_or_reordered_message(indexes, expected_error):
    assert find_first_error(select_bodies(*indexes)) == expected_error


@pytest.mark.parametrize("corrupt", [lambda body: body[:-1], lambda body: body[:30] + b"xx" + body[32:]])
def test_checker_detects_corrupt_body(corrupt):
    assert find_first_error(map(corrupt, select_bodies(0))) == "Message 0 of partition 0 has a corrupt body."


def test_random_bodies_have_the_stated_size_and_do_not_compress():
    stream = b"".join(BodyGenerator(Load(200)).iter_bodies())
    assert len(stream) == 200 * 1024
    assert len(zlib.compress(stream)) > 0.98 * len(stream)


def test_documents_are_distinct_json():
    documents = [json.loads(body[BODY_HEADER.size :]) for body in BodyGenerator(Load(50, documents=True)).iter_bodies()]
    assert len({document["order_id"] for document in documents}) == 50
