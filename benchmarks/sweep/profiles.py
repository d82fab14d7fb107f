"""The message profiles that the cases send, and the verification of received messages."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.bodies import BODY_HEADER, KIB, MIB, BodyGenerator, DeliveryChecker, Load
from benchmarks.errors import BenchmarkError
from benchmarks.sweep.trial import Case, Trial, expect_equal


class MessageSpec(NamedTuple):
    """The arguments of one put."""

    queue: str
    body: bytes
    options: dict[str, Any]


@dataclass(frozen=True)
class MessageProfile:
    """The body size, put options and target queues of a series of messages."""

    size: int = KIB
    options: Callable[[int], dict[str, Any]] = lambda _: {}
    """Returns the put options for the message at an index."""
    partition_count: int = 1
    """Order is guaranteed among messages whose indexes are equal modulo this count."""
    queues: tuple[str, ...] = ("ORDERS",)

    def create_load(self, count: int) -> Load:
        """Return the `Load` for `count` messages of this profile."""
        return Load(count, self.size, self.partition_count)

    def create_messages(self, count: int) -> list[MessageSpec]:
        """Return `count` messages, assigned round-robin to `queues`."""
        bodies = enumerate(BodyGenerator(self.create_load(count)).iter_bodies())
        return [MessageSpec(self.queues[index % len(self.queues)], body, self.options(index)) for index, body in bodies]

    def count_for_queue(self, count: int, queue: str) -> int:
        """Return how many of `count` messages go to `queue`."""
        return len(range(self.queues.index(queue), count, len(self.queues)))


PROFILES = {
    "64B": MessageProfile(64),
    "1KiB": MessageProfile(),
    "64KiB": MessageProfile(64 * KIB),
    "16MiB": MessageProfile(16 * MIB),
    "headers": MessageProfile(
        options=lambda n: {"headers": {"shop": f"Магазин {n % 300}", "n": n, "tags": ["paid", n / 8]}}
    ),
    "keys": MessageProfile(options=lambda n: {"key": f"customer-{n % 700}"}, partition_count=700),
    "one-key": MessageProfile(options=lambda n: {"key": "ledger"}),
    "a-key-each": MessageProfile(options=lambda n: {"key": f"order-{n}"}),
    "dedupe-keys": MessageProfile(options=lambda n: {"dedupe_key": secrets.token_hex(12)}),
    "priorities": MessageProfile(options=lambda n: {"priority": n * 7 % 10}, partition_count=10),
    "expiries": MessageProfile(options=lambda n: {"expiry": 3600 + n % 1000 / 8}),
    "queues": MessageProfile(partition_count=100, queues=tuple(f"ORDERS.{n}" for n in range(100))),
}
DEFAULT_PROFILE = PROFILES["1KiB"]


def create_profile_cases(
    name: str, measure: Callable[[Trial, MessageProfile], None], counts: Mapping[str, int], **case_options: Any
) -> list[Case]:
    """Return one case named `<name>/<profile>` per entry of `counts`, which maps a profile name to its base size."""

    def create_case(profile: str) -> Case:
        return Case(
            f"{name}/{profile}", lambda trial: measure(trial, PROFILES[profile]), counts[profile], **case_options
        )

    return list(map(create_case, counts))


class MessageChecker:
    """Checks that each message in `specs` is received once, in order, and with its body, headers and key."""

    def __init__(self, profile: MessageProfile, specs: list[MessageSpec]) -> None:
        self._partition_count, self._specs = profile.partition_count, specs
        self._checker = DeliveryChecker(profile.create_load(len(specs)))

    @property
    def missing_count(self) -> int:
        return self._checker.missing_count

    def check_message(self, body: bytes, headers: Mapping[str, Any], key: str | None) -> None:
        """Check one received message. Errors in the body or the order are raised by `check_complete`."""
        self._checker.check_body(body)
        partition, sequence, _ = BODY_HEADER.unpack_from(body)
        options = self._specs[sequence * self._partition_count + partition].options
        if options or headers or key:
            expect_equal("headers and key", (headers, key), (options.get("headers", {}), options.get("key")))

    def check_bodies(self, bodies: Iterable[bytes]) -> None:
        """Check all received `bodies` and call `check_complete`, for an interface that returns only bodies."""
        for body in bodies:
            self._checker.check_body(body)
        self.check_complete()

    def check_complete(self) -> None:
        """Raise `BenchmarkError` if a message was lost, duplicated, reordered or corrupted."""
        if self._checker.first_error:
            raise BenchmarkError(self._checker.first_error)
        expect_equal("number of missing messages", self.missing_count, 0)
