"""Measures the dedupe index on its own as it grows: python -m benchmarks.interfaces.dedupe_index

Keys are inserted as a busy node inserts them: each loop iteration checks and adds a batch, and does one maintenance
step. A virtual clock spreads them over `history`. All times are CPU time.
"""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import click
import psutil
from xxhash import xxh3_64_intdigest

from benchmarks.workspaces import CACHE_DIRECTORY, open_workspace
from qmgr.store.database import Database
from qmgr.store.dedupe_keys import MESSAGE_ID_SIZE
from qmgr.store.hash_index import HASH_SIZE, HashIndex

BATCH_SIZE = 1000
SAMPLE_SIZE = 100_000
TREE = "key_hashes"
MIB = 1 << 20


def hash_keys(numbers: range) -> list[int]:
    """Return the hashes of the keys with these numbers."""
    return [xxh3_64_intdigest(number.to_bytes(8)) for number in numbers]


def measure_cpu_seconds(call: Callable[[], object]) -> float:
    """Return the CPU time of one invocation of `call`."""
    start_time = time.process_time()
    call()
    return time.process_time() - start_time


def read_anonymous_bytes() -> int:
    """Return the resident memory of this process, without mapped files."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


class IndexTrial:
    """A dedupe index that will receive `key_count` keys. Its clock advances by a millisecond for each key."""

    def __init__(self, db: Database, key_count: int) -> None:
        self._db = db
        self._key_count = key_count
        self._index = HashIndex(db, TREE, MESSAGE_ID_SIZE)
        self._now = 0
        self._longest_step = 0.0
        self._has_maintenance = False

    def run_maintenance_step(self) -> None:
        """Run one maintenance step, and commit a checkpoint if one is overdue."""
        start_time = time.process_time()
        self._has_maintenance = self._index.run_maintenance_step(self._now, self._now - self._key_count)
        self._longest_step = max(self._longest_step, time.process_time() - start_time)
        if self._db.is_checkpoint_overdue:
            self._db.commit_checkpoint()

    def insert_keys(self) -> None:
        """Insert all keys, and report the cost."""
        process, values = psutil.Process(), [bytes(MESSAGE_ID_SIZE)] * BATCH_SIZE
        io_before, base_memory = process.io_counters(), read_anonymous_bytes()
        insert_seconds, peak_memory = 0.0, base_memory
        for first_number in range(0, self._key_count, BATCH_SIZE):
            self._now = first_number
            hashes = hash_keys(range(self._now, self._now + BATCH_SIZE))
            start_time = time.process_time()
            self._index.add(hashes, values, self._now)
            if self._has_maintenance or self._index.needs_maintenance:
                self.run_maintenance_step()
            insert_seconds += time.process_time() - start_time
            if self._now % (16 * BATCH_SIZE) == 0:
                peak_memory = max(peak_memory, read_anonymous_bytes())
        self._db.commit_checkpoint()
        entry_bytes = self._key_count * (HASH_SIZE + MESSAGE_ID_SIZE)
        # `write_bytes` would count a whole folio of the page cache, up to 2 MiB, for each page that is written.
        written_bytes = process.io_counters().write_chars - io_before.write_chars
        click.echo(f"  insert, with merges and checkpoints  {insert_seconds / self._key_count * 1e6:.2f} us a key")
        click.echo(f"  write amplification, in write calls  {written_bytes / entry_bytes:.1f}")
        click.echo(
            f"  stored size                          {self._db.get_tree_bytes(TREE) / self._key_count:.1f} B a key"
        )
        click.echo(f"  longest maintenance step             {self._longest_step * 1000:.0f} ms")
        click.echo(f"  peak anonymous memory of the index   {(peak_memory - base_memory) / MIB:.0f} MiB")

    def measure_lookups(self) -> None:
        """Report the cost of an unknown key, including false positives, and of a known key of any age."""
        unknown_hashes = hash_keys(range(self._key_count, self._key_count + SAMPLE_SIZE))
        known_hashes = hash_keys(range(0, self._key_count, max(10 * self._key_count // SAMPLE_SIZE, 1)))
        for name, hashes, expected_count in ("miss", unknown_hashes, 0), ("hit", known_hashes, len(known_hashes)):
            start_time = time.process_time()
            candidates = self._index.select_possible(hashes)
            found_count = sum(next(self._index.iter_values(value), None) is not None for value in candidates)
            seconds = time.process_time() - start_time
            assert found_count == expected_count, f"found {found_count} keys, expected {expected_count}"
            click.echo(f"  {name:<37}{seconds / len(hashes) * 1e6:.2f} us a key")

    def measure_reopening(self) -> None:
        """Report the time until a reopened index serves its first lookup, and the time to load its Bloom filter."""
        self._index = HashIndex(self._db, TREE, MESSAGE_ID_SIZE)
        open_seconds = measure_cpu_seconds(lambda: self._index.select_possible([0]))
        unknown_hashes, load_seconds = hash_keys(range(self._key_count, self._key_count + BATCH_SIZE)), 0.0
        self._has_maintenance = True
        while self._has_maintenance and len(self._index.select_possible(unknown_hashes)) > BATCH_SIZE // 20:
            load_seconds += measure_cpu_seconds(self.run_maintenance_step)
        click.echo(f"  open                                 {open_seconds * 1000:.0f} ms")
        click.echo(f"  load the filter, in the background   {load_seconds:.2f} s")


def measure_index(directory: Path, key_count: int) -> None:
    """Build an index of `key_count` keys in `directory`, and print its measurements."""
    click.echo(f"{key_count:,} keys")
    with closing(Database(directory)) as db:
        db.reserve_map(128 * key_count)
        db.commit_checkpoint()
        trial = IndexTrial(db, key_count)
        trial.insert_keys()
        trial.measure_lookups()
        trial.measure_reopening()


@click.command(help=__doc__)
@click.option("--count", "counts", multiple=True, default=[1_000_000, 50_000_000], show_default=True, help="Key count.")
def main(counts: tuple[int, ...]) -> None:
    for count in counts:
        with open_workspace(CACHE_DIRECTORY / "interfaces") as workspace:
            measure_index(workspace.directory, count)


if __name__ == "__main__":
    main()
