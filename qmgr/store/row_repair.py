"""The first stage of a repair: it restores valid checksums and key order, without interpreting the rows."""

from typing import Final

from qmgr.store.checksums import MIRROR, MIRRORED_TREES, correct_row, get_mirror_key, is_row_intact
from qmgr.store.database import Database
from qmgr.store.journal import read_journal
from qmgr.store.meta import FORMAT
from qmgr.store.progress import Progress
from qmgr.store.recovery import apply_changes, read_journal_contents
from qmgr.store.repair_state import QuarantinedRow, RepairState, load_repair_state, quarantine_row, save_repair_state
from qmgr.store.trees import TREES

_ROWS_PER_REPORT: Final = 1024


def repair_rows(db: Database, progress: Progress) -> None:
    """Correct or quarantine each damaged row, and add what was found, in the journal too, to the `RepairState`."""
    repair = _RowRepair(db, progress)
    db.txn.drop(db.trees["scratch"], delete=False)
    for tree in range(len(TREES)):
        repair.repair_tree(tree)
    _reapply_journal(db)
    for tree in MIRRORED_TREES:
        repair.reconcile_mirror(tree)
    state = load_repair_state(db) or RepairState()
    state.restored_count += repair.restored_count + db.recovered_journal.corrected_count
    state.lost_commits += [(loss.commit_count, loss.since, loss.until) for loss in db.recovered_journal.lost_commits]
    for row in repair.unrecoverable_rows:
        quarantine_row(db, state, row)
    save_repair_state(db, state)
    db.commit_checkpoint()


def _reapply_journal(db: Database) -> None:
    """Apply the journal again. A damaged key misleads searches, so a change may have missed its row before."""
    # A migration has made a checkpoint since, which holds the journal's changes.
    if db.format == FORMAT:
        contents = read_journal_contents(db.get_stored, read_journal(db.directory), db.directory)
        apply_changes(db.txn, list(db.trees.values()), contents.changes)


def ensure_searchable(db: Database, tree: int) -> bool:
    """Rebuild the tree if a search would miss a row, as after damage to a branch page. Returns whether it did."""
    txn, handle, scratch = db.txn, db.trees[TREES[tree]], db.trees["scratch"]
    search, previous_key = txn.cursor(handle), b""
    for key in txn.cursor(handle).iternext(values=False):
        if key <= previous_key or not search.set_key(key):
            break
        previous_key = key
    else:
        return False
    for source, target in ((handle, scratch), (scratch, handle)):
        txn.cursor(target).putmulti(txn.cursor(source))
        txn.drop(source, delete=False)
    return True


class _RowRepair:
    def __init__(self, db: Database, progress: Progress) -> None:
        self._db = db
        self._progress = progress
        self._handles = list(db.trees.values())
        self._row_count = db.count_rows(*TREES)
        self._checked_count = 0
        #: The trees whose keys were out of order. Such a tree may have held an old value beside the current one.
        self._rebuilt_trees: set[int] = set()
        self.restored_count = 0
        self.unrecoverable_rows: list[QuarantinedRow] = []

    def repair_tree(self, tree: int) -> None:
        """Correct the damaged rows of the tree with index `tree`, and move the others to `unrecoverable_rows`."""
        damaged_rows = self._remove_damaged_rows(tree)
        if ensure_searchable(self._db, tree):
            self._rebuilt_trees.add(tree)
            self.restored_count += 1
        for key, stored_value in damaged_rows:
            corrected_row = correct_row(tree, key, stored_value)
            if corrected_row:
                # The journal may have written a later value while the key was damaged.
                self._db.txn.put(*corrected_row, overwrite=False, db=self._handles[tree])
            if corrected_row or tree == MIRROR:
                self.restored_count += 1
            else:
                self.unrecoverable_rows.append(QuarantinedRow(TREES[tree], key, stored_value))

    def reconcile_mirror(self, tree: int) -> None:
        """Restore the rows that `tree` has lost from the mirror, and those that the mirror has lost from `tree`."""
        txn, handle, mirror = self._db.txn, self._handles[tree], self._handles[MIRROR]
        lost_rows = [row for row in self.unrecoverable_rows if row.tree == TREES[tree]]
        is_mirror_preferred = tree in self._rebuilt_trees and MIRROR not in self._rebuilt_trees
        for mirror_key, stored_value in txn.cursor(mirror):
            if (
                mirror_key[0] == tree
                and txn.put(mirror_key[1:], stored_value, overwrite=False, db=handle)
                and lost_rows
            ):
                self.unrecoverable_rows.remove(lost_rows.pop())
                self.restored_count += 1
            elif mirror_key[0] == tree and is_mirror_preferred:
                txn.put(mirror_key[1:], stored_value, db=handle)
        for key, stored_value in txn.cursor(handle):
            if txn.get(get_mirror_key(tree, key), db=mirror) != stored_value:
                txn.put(get_mirror_key(tree, key), stored_value, db=mirror)

    def _remove_damaged_rows(self, tree: int) -> list[tuple[bytes, bytes]]:
        """Return the removed rows. A search may not find a damaged key, so only the cursor can delete it."""
        cursor, damaged_rows = self._db.txn.cursor(self._handles[tree]), []
        has_row = cursor.first()
        while has_row:
            if self._checked_count % _ROWS_PER_REPORT == 0:
                self._progress("Checking records", self._checked_count, self._row_count)
            self._checked_count += 1
            key, stored_value = cursor.item()
            if is_row_intact(tree, key, stored_value):
                has_row = cursor.next()
            else:
                damaged_rows.append((key, stored_value))
                cursor.delete()
                has_row = bool(cursor.key())
        return damaged_rows
