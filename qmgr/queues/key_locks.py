"""The locks of a local queue's ordering keys.

Of the messages with one key, only the owner of the *key lock* may be delivered. It keeps the lock while it is leased or
waits for a retry, and the others wait in the key's wait queue.

The owner can also be a *run*: fresh messages that one get has leased together, and that the client passes to the
application one at a time. A message leaves its run when its lease ends, and joins the wait queue if it is to be
delivered again. The run keeps the lock until its last message has left, so settlements may arrive in any order.

A *held run* belongs to one consumer, its *holder*, whose later gets extend it (see `held_runs`).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from qmgr.queues.key_wait_queues import KeyWaitQueues
from qmgr.queues.ready_refs import ReadyRefs
from qmgr_channels import bitmap

#: In place of a ref: a run owns the lock.
_RUN_OWNER: Final = -1
#: The ordering keys of an entry's messages by index, or None if it has none.
KeyColumn = list[str | None] | None


@dataclass(slots=True)
class Run:
    """The leased messages that own one key lock together."""

    #: The refs of the messages that are still leased, as a set in ascending order.
    refs: dict[int, None]
    #: The lowest ref that has left the run to be delivered again.
    first_returned_ref: int | None = None
    #: None unless it is a held run.
    holder: object = None
    #: A waiting ref whose message does not match the holder's selector.
    unmatched_ref: int | None = None


def iter_keys(keys: KeyColumn, mask: int) -> Iterator[tuple[int, str]]:
    """Yield the index and key of each message in `mask` that has a key."""
    if keys:
        for index in bitmap.to_indexes(mask):
            key = keys[index]
            if key is not None:
                yield index, key


class KeyLocks:
    """The key locks of one local queue. A message that receives a lock is added to `ready_refs`."""

    def __init__(self, wait_queues: KeyWaitQueues, ready_refs: ReadyRefs) -> None:
        self.wait_queues = wait_queues
        self._ready_refs = ready_refs
        #: For each locked key: the ref that owns the lock.
        self.owners: dict[str, int] = {}
        self._runs: dict[str, Run] = {}
        #: By holder and key: the held runs among `_runs`.
        self._held_runs: dict[object, dict[str, Run]] = {}
        #: The keys that are still locked by a run with no messages left.
        self._ended_run_keys: list[str] = []
        #: Set whenever a lock passes to a waiting message.
        self.has_transferred_lock = False

    def acquire_lock(self, key: str, ref: int) -> bool:
        """Return whether `ref` now owns the lock of `key`. If not, it has been added to the key's wait queue."""
        if self.owners.setdefault(key, ref) == ref:
            return True
        self.wait_queues.push_ref(key, ref)
        return False

    def release_lock(self, key: str) -> None:
        """Pass the lock of `key` to the first waiting message, if there is one."""
        next_ref = self.wait_queues.pop_ref(key)
        if next_ref is None:
            self.owners.pop(key, None)
            return
        self.owners[key] = next_ref
        self._ready_refs.push_ref(next_ref, key)
        self.has_transferred_lock = True

    def release_stale_ref(self, ref: int) -> None:
        """Release the lock of the message `ref`, if it owns one. It was removed from the queue while it was ready."""
        key = self._ready_refs.keys_by_ref.pop(ref, None)
        if key is not None and self.owners.get(key) == ref:
            self.release_lock(key)

    def release_locks(self, base_ref: int, keys: KeyColumn, mask: int) -> None:
        """Release the locks of the selected or leased messages `mask`, which will not be delivered again."""
        runs = self._runs
        for index, key in iter_keys(keys, mask):
            if key in runs:
                self._remove_from_run(key, base_ref + index)
            else:
                self.release_lock(key)

    def start_run(self, key: str, refs: list[int]) -> None:
        """Give the lock of `key` to the run of the ascending `refs`. The first owns it, and the others do not wait."""
        self.owners[key] = _RUN_OWNER
        self._runs[key] = Run(dict.fromkeys(refs))

    def get_run(self, key: str) -> Run:
        """Return the run that owns the lock of `key`."""
        return self._runs[key]

    def add_to_held_run(self, holder: object, key: str, ref: int) -> None:
        """Add `ref` to the run of `key` that `holder` holds. If there is none, `ref` owns the lock, and starts one."""
        run = self._runs.get(key)
        if run is None:
            self.owners[key] = _RUN_OWNER
            self._runs[key] = self._held_runs.setdefault(holder, {})[key] = Run({ref: None}, holder=holder)
            return
        if ref > next(reversed(run.refs)):
            run.refs[ref] = None
        else:
            run.refs = dict.fromkeys(sorted([ref, *run.refs]))
        run.first_returned_ref = None

    def list_first_successors(self, holder: object) -> list[tuple[int, str]]:
        """Return the first waiting ref and the key, for each run of `holder` that can be extended.

        A run cannot be extended while it has a message that follows one which was returned for redelivery.
        """
        runs = self._held_runs.get(holder)
        if not runs:
            return []
        successors = []
        for key in runs.keys() & self.wait_queues.get_keys():
            run, ref = runs[key], self.wait_queues.get_first_ref(key)
            if ref is not None and (
                run.first_returned_ref is None or run.first_returned_ref > next(reversed(run.refs))
            ):
                successors.append((ref, key))
        return successors

    def return_from_runs(self, base_ref: int, keys: KeyColumn, mask: int, *, is_retry: bool) -> int:
        """Remove the leased messages `mask` from their runs for redelivery. Return the mask of those that were in one.

        They join their wait queues. With `is_retry` they do so later, when the dispatcher tracks their new refs.
        """
        returned_mask = 0
        for index, key in iter_keys(keys, mask) if self._runs else ():
            run, ref = self._runs.get(key), base_ref + index
            if run:
                returned_mask |= 1 << index
                run.first_returned_ref = min(ref, run.first_returned_ref or ref)
                self._remove_from_run(key, ref)
                if not is_retry:
                    self.wait_queues.push_ref(key, ref)
        return returned_mask

    def get_successor_mask(self, base_ref: int, keys: KeyColumn, mask: int, *, is_held_only: bool = False) -> int:
        """Return the leased messages of `mask` that must be delivered after another message of their run.

        With `is_held_only`, only held runs are considered.
        """
        successor_mask = 0
        first_refs: dict[str, int] = {}
        for index, key in iter_keys(keys, mask) if self._runs else ():
            run = self._runs.get(key)
            if run and not (is_held_only and run.holder is None):
                if key not in first_refs:
                    first_leased_ref = next(iter(run.refs))
                    first_refs[key] = min(first_leased_ref, run.first_returned_ref or first_leased_ref)
                successor_mask |= (first_refs[key] < base_ref + index) << index
        return successor_mask

    def release_ended_runs(self) -> None:
        """Release the locks of runs that have ended. Track all retries first, since one may be the next owner."""
        while self._ended_run_keys:
            self.release_lock(self._ended_run_keys.pop())

    def _remove_from_run(self, key: str, ref: int) -> None:
        run = self._runs[key]
        del run.refs[ref]
        if run.refs:
            return
        del self._runs[key]
        self._ended_run_keys.append(key)
        if run.holder is not None:
            del self._held_runs[run.holder][key]
            if not self._held_runs[run.holder]:
                del self._held_runs[run.holder]
