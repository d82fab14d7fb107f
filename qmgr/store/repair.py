"""The last stage of a repair: it makes the id index agree with the entries, and reports losses as incidents."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from qmgr.api.address import Address, is_reserved
from qmgr.api.status import Status
from qmgr.store.batch_index import INDEX_TREES, BatchIndex
from qmgr.store.incidents import MAX_NAMED_BATCHES, Incident, IncidentStore, LostMessages
from qmgr.store.index_records import BatchRecord, EntryLocation
from qmgr.store.progress import Progress
from qmgr.store.repair_state import RepairState
from qmgr.store.subqueues import SubqueueStore
from qmgr_channels import bitmap


@dataclass
class LossReport:
    """Determines which messages the damage in `state` has lost. Call `repair_index`, then `add_incidents`."""

    subqueues: SubqueueStore
    index: BatchIndex
    node: str
    state: RepairState
    _are_ids_lost: bool = False

    def repair_index(self, progress: Progress) -> None:
        """Restore the index's records of waiting entries, and add the messages that have no entry to `state`."""
        state = self.state
        damaged_trees = state.quarantined_counts.keys() & set(INDEX_TREES)
        if state.lost_commits:
            # A message whose id was lost with its commit is admitted again, unless a later commit shows its state.
            damaged_trees |= set(INDEX_TREES) - {"ids", "archive"}
        if state.lost_commits or "ids" in damaged_trees:
            self.index.horizons.mark_records_incomplete()
        if damaged_trees:
            progress("Repairing the id index", 0, None)
            self.subqueues.flush()
            self._are_ids_lost = self.index.repair_trees(damaged_trees)
        self._exclude_processed_messages()
        if state.missing_count or state.lost_commits or "entries" in state.quarantined_counts:
            progress("Finding lost messages", 0, None)
            reported_keys = {(loss.batch_id, loss.destination) for loss in state.lost_messages}
            for batch_id, record in self.index.iter_unarchived_batches():
                if state.lost_commits:
                    self._remove_outdated_messages(batch_id, record)
                lost_messages = self._find_lost_messages(batch_id, record)
                state.lost_messages += [
                    loss for loss in lost_messages if (batch_id, loss.destination) not in reported_keys
                ]

    def add_incidents(self, incidents: IncidentStore, checkpoint_at: int) -> None:
        """Add an incident that describes the damage, if there was any.

        `checkpoint_at` is a wall time that precedes every lost commit, in Unix milliseconds.
        """
        state = self.state
        listed_count = sum(bitmap.unpack(loss.packed_mask).bit_count() for loss in state.lost_messages)
        quarantined_count = sum(state.quarantined_counts.values())
        incident = Incident("damage", count=max(listed_count, state.missing_count))
        incident.messages = state.lost_messages[:MAX_NAMED_BATCHES]
        sentences = []
        if state.lost_commits:
            incident.kind = "journal_damage"
            incident.since = min(since or checkpoint_at for _, since, _ in state.lost_commits)
            incident.until = max(until for _, _, until in state.lost_commits)
            commit_count = sum(count for count, _, _ in state.lost_commits)
            sentences.append(
                f"The journal was damaged, and {commit_count:,} of its confirmed commits could not be read. "
                "Peers resend what those had received. Put again what applications put here in that period."
            )
        if state.restored_count:
            sentences.append(f"Damaged records restored exactly: {state.restored_count:,}.")
        if quarantined_count:
            trees = ", ".join(sorted(state.quarantined_counts))
            sentences.append(f"Damaged records moved to quarantine: {quarantined_count:,} ({trees}).")
        if state.quarantined_counts.keys() & {"state", "notes"}:
            sentences.append("A token, a declared object, a channel's stop or an id mapping may be missing.")
        if "audit" in state.quarantined_counts:
            sentences.append("The audit log may be incomplete.")
        if "outcomes" in state.quarantined_counts:
            sentences.append("The trace of a message may be incomplete.")
        if self._are_ids_lost:
            sentences.append(
                "Some ids and dedupe keys may be lost: a put that repeats one is stored again, "
                "and a peer's replay that cannot be checked goes to DEAD."
            )
        if sentences or incident.count:
            incident.detail = " ".join([*sentences, "Check the disk."])
            incidents.add_incident(incident)

    def _list_locations(self, batch_id: bytes, record: BatchRecord) -> list[EntryLocation]:
        return [
            *record.locations,
            *(outcome.location for outcome in self.index.list_outcomes(batch_id) if outcome.location),
        ]

    def _get_processed_masks(self, batch_id: bytes) -> dict[tuple[Address, int], int]:
        """Return the mask of the processed messages by destination and copy id. It is 0 for any other key."""
        masks: dict[tuple[Address, int], int] = defaultdict(int)
        for outcome in self.index.list_outcomes(batch_id):
            if outcome.status is Status.PROCESSED:
                masks[outcome.destination, outcome.copy_id] |= bitmap.unpack(outcome.packed_mask)
        return masks

    def _exclude_processed_messages(self) -> None:
        """Remove the processed messages from `state.lost_messages`. An outdated entry lacks its content too."""
        for loss in self.state.lost_messages:
            processed_mask = self._get_processed_masks(loss.batch_id)[loss.destination, loss.copy_id]
            loss.packed_mask = bitmap.pack(bitmap.unpack(loss.packed_mask) & ~processed_mask)
        self.state.lost_messages = [loss for loss in self.state.lost_messages if loss.packed_mask]

    def _remove_outdated_messages(self, batch_id: bytes, record: BatchRecord) -> None:
        """Remove each message from a local entry if it has been processed, or is also in a later entry of that queue.

        A lost commit leaves a message in the entry from which it had moved it, whatever later commits did with it.
        """
        accounted_masks = self._get_processed_masks(batch_id)
        locations = reversed(self._list_locations(batch_id, record))
        for number, end in dict.fromkeys((location.subqueue_number, location.end) for location in locations):
            subqueue = self.subqueues.by_number.get(number)
            entry = subqueue.get_entry(end) if subqueue and not subqueue.state.send_state else None
            if subqueue and entry and entry.envelope.id == batch_id:
                copy_key = subqueue.state.get_destination(self.node), entry.envelope.copy_id
                outdated_mask = entry.live_mask & accounted_masks[copy_key]
                accounted_masks[copy_key] |= entry.live_mask
                if outdated_mask:
                    subqueue.remove_messages(entry, outdated_mask)

    def _find_lost_messages(self, batch_id: bytes, record: BatchRecord) -> Iterator[LostMessages]:
        """Yield the messages that entered a subqueue, and neither wait in one, nor were sent, nor were settled."""
        expected_masks: dict[Address, int] = defaultdict(int)
        for location in record.locations:
            subqueue = self.subqueues.find_subqueue(location.subqueue_number, location.end)
            stored_mask = bitmap.full_mask(record.count) & ~bitmap.unpack(location.absent_mask)
            if subqueue:
                expected_masks[subqueue.state.get_destination(self.node)] |= stored_mask
            elif self.state.lost_commits and location.subqueue_number not in self.subqueues.by_number:
                # A lost commit may have created the subqueue, and then only the record names its queue.
                for queue, _, packed_mask in record.received_masks:
                    expected_masks[Address(queue, self.node)] |= stored_mask & bitmap.unpack(packed_mask)
        for outcome in self.index.list_outcomes(batch_id):
            mask = bitmap.unpack(outcome.packed_mask)
            if outcome.location:
                expected_masks[outcome.destination] |= mask
            elif outcome.status is not Status.AWAITING_SEND:
                expected_masks[outcome.destination] &= ~mask
        for location in self._list_locations(batch_id, record):
            subqueue = self.subqueues.by_number.get(location.subqueue_number)
            if subqueue:
                send_state, entry = subqueue.state.send_state, subqueue.get_entry(location.end)
                if send_state and (entry or location.end <= send_state.confirmed.seq):
                    expected_masks[send_state.destination] &= bitmap.unpack(location.absent_mask)
                elif send_state:
                    confirmed_count = max(send_state.confirmed.seq - (location.end - record.count), 0)
                    expected_masks[send_state.destination] &= ~bitmap.full_mask(confirmed_count) | bitmap.unpack(
                        location.absent_mask
                    )
                elif entry:
                    expected_masks[subqueue.state.get_destination(self.node)] &= ~entry.live_mask
        for destination, mask in expected_masks.items():
            if mask and not is_reserved(destination.queue):
                yield LostMessages(batch_id, bitmap.pack(mask), destination)
