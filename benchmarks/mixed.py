"""The attributes of the messages of a mixed load (W9 and W10).

They are a function of the body's header, so a consumer can check them without sharing state with the producer.
"""

from xxhash import xxh3_128_hexdigest

from benchmarks.bodies import BODY_HEADER
from benchmarks.errors import BenchmarkError

MESSAGE_CLASSES = "order", "price", "stock"

_SHOPS = [f"SHOP{number}" for number in range(300)]
# From an hour to a day, so that no message expires during a run.
_MIN_TTL_SECONDS, _TTL_SPREAD_SECONDS = 3600, 82_800

Attributes = tuple[str, str, dict[str, str], int]
"""A message's class, dedupe key, headers and TTL in seconds. A plain tuple keeps the load generator's cost low."""


def build_attributes(body: bytes) -> Attributes:
    """Return the attributes of the message with `body`.

    The dedupe key is a hash of the body's header, which includes the put time, so no two runs share a key.
    """
    partition, sequence, _ = BODY_HEADER.unpack_from(body)
    number = partition + sequence
    return (
        MESSAGE_CLASSES[number % len(MESSAGE_CLASSES)],
        xxh3_128_hexdigest(body[: BODY_HEADER.size]),
        {"format": "binary", "shop": _SHOPS[number % len(_SHOPS)], "number": str(sequence)},
        _MIN_TTL_SECONDS + number * 7919 % _TTL_SPREAD_SECONDS,
    )


def check_attributes(body: bytes, message_class: str | None, dedupe_key: str | None, headers: dict[str, str]) -> None:
    """Raise `BenchmarkError` unless the message with `body` arrived with the attributes that it was put with.

    `headers` may also hold headers that the broker added.
    """
    expected = expected_class, expected_key, expected_headers, _ = build_attributes(body)
    if message_class != expected_class or dedupe_key != expected_key or not expected_headers.items() <= headers.items():
        raise BenchmarkError(
            f"A message has the class, dedupe key and headers {(message_class, dedupe_key, headers)}, "
            f"expected {expected[:3]}."
        )
