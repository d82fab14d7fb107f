"""Corrupts the files of a stopped node. Each function records its maximum possible loss in the checker."""

from qmgr.store.batch_index import INDEX_TREES
from qmgr.store.checksums import MAX_CORRECTABLE_BYTES, MIRRORED_TREES, is_row_intact
from qmgr.store.files import DATA_FILE
from qmgr.store.journal import HEADER_SIZE, JOURNAL_FILE
from qmgr.store.trees import TREES
from tests.harness.damage import flip_random_bit, list_rows, overwrite_random_bytes
from tests.simulation.machine import Machine

MIRRORED_TREE_NAMES = {"mirror", *(TREES[tree] for tree in MIRRORED_TREES)}


def damage_random_row(machine: Machine, scheduler, checker):
    """Corrupt a random row. The tree is drawn first, so that small trees are damaged as often as large ones."""
    if not (machine.directory / DATA_FILE).stat().st_size:
        return
    rows, random = list_rows(machine.directory), scheduler.random
    if machine.committed.is_mirrored_row_damaged:
        # Damage to both copies of a row can keep the node from starting.
        rows = [row for row in rows if row.tree not in MIRRORED_TREE_NAMES]
    if not rows:
        return
    trees = sorted({row.tree for row in rows})
    tree = random.choice([*trees, *(name for name in trees * 3 if name in ("entries", "blobs"))])
    row = random.choice([row for row in rows if row.tree == tree])
    damage = random.choice((flip_random_bit, overwrite_random_bytes))
    scheduler.log_event(machine.label, damage.__name__, "in", tree, row.key.hex())
    is_second_damage = not is_row_intact(TREES.index(tree), row.key, row.stored)
    damage(machine.directory, row, random)
    machine.committed.is_damaged = True
    machine.committed.is_mirrored_row_damaged |= tree in MIRRORED_TREE_NAMES
    if tree == "blobs" or damage is overwrite_random_bytes or is_second_damage:
        checker.record_damage(machine.name, may_lose_ids=tree in INDEX_TREES)
        if tree == "outcomes":
            checker.nodes_with_lost_outcomes.add(machine.name)


def damage_journal(machine: Machine, scheduler, checker):
    """Damage a random commit since the last checkpoint, if there is one."""
    if machine.journal_records:
        record = scheduler.random.choice(machine.journal_records)
        damage_journal_record(machine, scheduler, checker, record, is_bit_flip=scheduler.draw_boolean(0.4))


def damage_journal_record(machine: Machine, scheduler, checker, record, *, is_bit_flip):
    """Corrupt one byte range of `record`.

    A flipped bit in a record of up to `MAX_CORRECTABLE_BYTES` bytes is corrected. Other damage loses that commit.
    """
    random = scheduler.random
    offset = random.randrange(record.start, record.end)
    payload_start = record.start + HEADER_SIZE
    is_large_payload = offset >= payload_start and record.end - payload_start > MAX_CORRECTABLE_BYTES
    xor_bytes = [1 << random.randrange(8)] if is_bit_flip else [0xFF] * min(4, record.end - offset)
    with (machine.directory / JOURNAL_FILE).open("r+b") as file:
        file.seek(offset)
        damaged_bytes = bytes(byte ^ xor for byte, xor in zip(file.read(len(xor_bytes)), xor_bytes, strict=True))
        file.seek(offset)
        file.write(damaged_bytes)
    index = machine.journal_records.index(record)
    is_in_tail = all(other.durable_count <= index for other in machine.journal_records)
    lost_records = machine.journal_records[index:] if is_in_tail else [record]
    scheduler.log_event(
        machine.label, f"has {xor_bytes} in the commit of {record.completed_at:.4f}", "(in the tail)" * is_in_tail
    )
    machine.journal_records = []
    if is_large_payload or not is_bit_flip:
        for lost_record in lost_records:
            machine.committed.discard_commit(lost_record.completed_at)
        # Damage to a record that no later record marks as durable looks like a torn write, so it counts as a rewind.
        checker.record_rewind(machine.name, emptied=False)
        if not is_in_tail:
            machine.committed.is_damaged = machine.committed.is_incident_expected = True
            checker.record_damage(machine.name, may_lose_ids=True)
