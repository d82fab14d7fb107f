"""Generates sequence-numbered message bodies and checks that each arrives once, in order and unchanged."""

import json
import random
import struct
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB

BODY_HEADER = struct.Struct("<HId")
"""The prefix of every body: its partition, its sequence number in that partition, and its put time."""

# Larger than the window of any compressor in use, so reusing payloads does not improve compression.
_POOL_BYTES = 16 * MIB
_MIXED_SIZE_RANGE = 200, 2000


@dataclass(frozen=True)
class Load:
    """The messages of one run: `count` bodies of `size` bytes.

    Messages are assigned round-robin to `partition_count` partitions. Order is guaranteed only within a partition.
    """

    count: int
    size: int = KIB
    partition_count: int = 1
    documents: bool = False
    """Whether to generate JSON documents of about 1 KiB instead of `size` random bytes."""
    mixed: bool = False
    """Whether the sizes vary from 200 to 2,000 bytes, and each message has the attributes of `benchmarks.mixed`."""

    def get_partition_indexes(self, partition: int) -> range:
        """Return the indexes of the messages in `partition`."""
        return range(partition, self.count, self.partition_count)

    def generate_payloads(self) -> list[bytes]:
        """Return the payloads that follow the header.

        The seed is fixed so that a consumer can generate the same ones.
        """
        rng = random.Random(0)
        distinct_count = min(self.count, max(1, _POOL_BYTES // self.size))
        if self.documents:
            return [_generate_order(rng) for _ in range(distinct_count)]
        if self.mixed:
            return [rng.randbytes(rng.randint(*_MIXED_SIZE_RANGE) - BODY_HEADER.size) for _ in range(distinct_count)]
        return [rng.randbytes(self.size - BODY_HEADER.size) for _ in range(distinct_count)]


class BodyGenerator:
    """Generates a load's bodies lazily.

    `start_time` is when the first body was requested, and `end_time` is when an iterator was last exhausted.
    """

    def __init__(self, load: Load) -> None:
        self._load = load
        self._payloads = load.generate_payloads()
        self.start_time = self.end_time = 0.0

    def iter_bodies(self, indexes: range | None = None) -> Iterator[bytes]:
        """Yield the bodies at `indexes`, or all bodies if `indexes` is None."""
        payloads, partition_count, pack, now = (
            self._payloads,
            self._load.partition_count,
            BODY_HEADER.pack,
            time.monotonic,
        )
        distinct_count, count = len(payloads), self._load.count
        self.start_time = self.start_time or now()
        for index in range(count) if indexes is None else indexes:
            yield pack(index % partition_count, index // partition_count, now()) + payloads[index % distinct_count]
        self.end_time = now()


class DeliveryChecker:
    """Checks the sequence and content of received bodies. `first_error` describes the first mismatch, if any."""

    def __init__(self, load: Load) -> None:
        self._payloads = load.generate_payloads()
        self._expected = [0] * load.partition_count
        self.missing_count = load.count
        self.byte_count = 0
        self.first_error = ""

    def check_body(self, body: bytes) -> float:
        """Check one received body and return the monotonic time at which it was put."""
        partition, sequence, put_time = BODY_HEADER.unpack_from(body)
        expected, payloads = self._expected, self._payloads
        payload = payloads[(sequence * len(expected) + partition) % len(payloads)]
        if sequence != expected[partition]:
            error_text = (
                "is a duplicate"
                if sequence < expected[partition]
                else f"is out of order: expected message {expected[partition]}"
            )
            self.first_error = self.first_error or f"Message {sequence} of partition {partition} {error_text}."
        elif len(body) != BODY_HEADER.size + len(payload) or not body.endswith(payload):
            self.first_error = self.first_error or f"Message {sequence} of partition {partition} has a corrupt body."
        expected[partition] = sequence + 1
        self.missing_count -= 1
        self.byte_count += len(body)
        return float(put_time)


_PRODUCTS = ("milk", "bread", "apples", "coffee", "rice", "cheese", "soap", "tea", "butter", "pasta", "eggs", "juice")


def _generate_order(rng: random.Random) -> bytes:
    order_lines = [
        {
            "sku": f"{rng.randrange(20_000):08d}",
            "name": f"{rng.choice(_PRODUCTS)} {rng.choice((100, 250, 500, 1000))} g",
            "quantity": rng.randint(1, 6),
            "unit_price": rng.randrange(49, 2000) / 100,
            "vat_rate": rng.choice((0, 10, 20)),
        }
        for _ in range(rng.randint(4, 14))
    ]
    order = {
        "order_id": str(uuid.UUID(int=rng.getrandbits(128), version=4)),
        "shop": f"SHOP{rng.randint(1, 300)}",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1_800_000_000 + rng.randrange(86_400))),
        "customer_id": rng.randrange(1_000_000),
        "payment": rng.choice(("card", "cash", "voucher")),
        "currency": "EUR",
        "lines": order_lines,
    }
    return json.dumps(order).encode()
