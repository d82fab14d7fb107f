"""A producer and a consumer, in separate processes. They verify sequence numbers and digests in constant memory."""

import multiprocessing
import time
from random import Random

from xxhash import xxh3_64

import qmgr

#: The message counts of puts. Small batches are committed to the journal, and large ones directly to LMDB.
BATCH_SIZES = (1, 1, 3, 10, 30, 100, 300, 1500)


class Traffic:
    """One stream of messages, from a client of the node `origin` to `queue` on the node `destination`."""

    origin, destination, queue = "SHOP1", "HQ", "ORDERS"

    def __init__(self, path, message_count, body_size, timeout, seed):
        self._path, self._timeout, self._seed = path, timeout, seed
        self._message_count, self._body_size = message_count, body_size
        context = multiprocessing.get_context("fork")
        #: Message counts: the producer's limit, the messages produced, and the messages consumed.
        self.produce_limit, self.produced_count, self.consumed_count = (context.RawValue("q") for _ in range(3))
        self._put_ids_digest, self._received_ids_digest = (context.RawValue("Q") for _ in range(2))
        self._processes = [context.Process(target=function, daemon=True) for function in (self._produce, self._consume)]

    def __enter__(self):
        for process in self._processes:
            process.start()
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.kill()
            process.join()

    def assert_clients_running(self):
        assert not any(process.exitcode for process in self._processes), "a client process failed: see its traceback"

    def assert_ids_match(self):
        for process in self._processes:
            process.join(self._timeout)
        assert self._put_ids_digest.value == self._received_ids_digest.value != 0, (
            "the digests of the put IDs and the received IDs differ"
        )

    def _build_body(self, number):
        return number.to_bytes(8) * (self._body_size // 8)

    def _connect(self, node):
        return qmgr.connect(self._path, node, timeout=self._timeout, wait=self._timeout)

    def _produce(self):
        client, id_hasher, random = self._connect(self.origin), xxh3_64(), Random(self._seed)
        while (start := self.produced_count.value) < self._message_count:
            end = min(start + random.choice(BATCH_SIZES), self.produce_limit.value)
            if end == start:
                time.sleep(0.001)
                continue
            bodies = map(self._build_body, range(start, end))
            id_hasher.update("".join(client.put_many(f"{self.queue}@{self.destination}", bodies)).encode())
            self.produced_count.value = end
        self._put_ids_digest.value = id_hasher.intdigest()

    def _consume(self):
        """Each get is acked before the next, so every message must be exactly the expected one."""
        client, id_hasher = self._connect(self.destination), xxh3_64()
        while (start := self.consumed_count.value) < self._message_count:
            messages = client.get(self.queue, 2000, wait=1)
            for expected_number, message in enumerate(messages, start):
                assert message.body == self._build_body(expected_number), (
                    f"{int.from_bytes(message.body[:8]):,} was delivered; expected {expected_number:,}"
                )
            client.ack(messages)
            id_hasher.update("".join([message.id for message in messages]).encode())
            self.consumed_count.value += len(messages)
        self._received_ids_digest.value = id_hasher.intdigest()
