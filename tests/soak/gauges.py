"""Each daemon's memory and store size, over time."""

import time
from typing import NamedTuple

from tests.harness.links import read_anonymous_memory

MIB = 1 << 20
#: The allowed growth of the peak size from the middle third of the samples to the last. A store grows in 8 MiB steps.
MEMORY_TOLERANCE, STORE_TOLERANCE = 3 * MIB, 9 * MIB


class Sample(NamedTuple):
    consumed_count: int
    memory: list[int]
    store: list[int]


class ResourceMonitor:
    def __init__(self, nodes, message_count):
        self._nodes, self._message_count = nodes, message_count
        self._started_at = time.monotonic()
        self._samples = []
        self._last_printed_row = -1
        columns = "".join(f"{f'{node.name} {subject}':>14}" for subject in ("memory", "store") for node in nodes)
        print(f"{'seconds':>8}{'messages':>12}{'kills':>7}{'cuts':>6}{columns}  (MiB)", flush=True)

    def record_sample(self, consumed_count, kill_count, cut_count):
        sample = Sample(consumed_count, [*map(_measure_memory, self._nodes)], [*map(_measure_store, self._nodes)])
        self._samples.append(sample)
        if (row := 20 * consumed_count // self._message_count) > self._last_printed_row:
            self._last_printed_row = row
            sizes = "".join(f"{size / MIB:14.1f}" for size in sample.memory + sample.store)
            print(
                f"{time.monotonic() - self._started_at:8.0f}{consumed_count:12,}{kill_count:7}{cut_count:6}{sizes}",
                flush=True,
            )

    def assert_usage_stable(self, last_kill_number):
        """Check the phases before and after message `last_kill_number` separately.

        Without kills the stream is faster, so its larger commits raise a store's peak size once. A restart would hide a
        memory leak, so memory is checked only in the second phase.
        """
        kill_samples = [sample for sample in self._samples if sample.consumed_count <= last_kill_number]
        final_samples = self._samples[len(kill_samples) :]
        for index, node in enumerate(self._nodes):
            for samples in (kill_samples, final_samples) if len(kill_samples) >= 3 else (final_samples,):
                store_sizes = [sample.store[index] for sample in samples]
                _assert_sizes_stable(f"the store of {node.name}", store_sizes, STORE_TOLERANCE)
            memory_sizes = [sample.memory[index] for sample in final_samples]
            _assert_sizes_stable(f"the memory of {node.name}", memory_sizes, MEMORY_TOLERANCE)


def _assert_sizes_stable(subject, sizes, tolerance):
    third_length = len(sizes) // 3
    assert third_length, f"{subject} has {len(sizes)} samples, but needs at least 3: increase --cuts"
    middle_peak, last_peak = max(sizes[third_length:-third_length]), max(sizes[-third_length:])
    assert last_peak <= middle_peak + tolerance, (
        f"{subject} grew from {middle_peak / MIB:.1f} to {last_peak / MIB:.1f} MiB"
    )


def _measure_memory(node):
    """Return the anonymous memory of `node` in bytes. It excludes the store's mapped pages, which are page cache."""
    return read_anonymous_memory(node) * MIB


def _measure_store(node):
    return sum(path.stat().st_size for path in node.data.iterdir() if path.is_file())
