"""Creating, verifying and restoring backups."""

import os
import stat
from pathlib import Path

import pytest

from qmgr.errors import Conflict, Corrupt, NotFound
from qmgr.maintenance.backup import create_backup, verify_backup
from qmgr.maintenance.restore import restore_store
from qmgr.maintenance.verify import verify_directory
from qmgr.store.files import DATA_FILE
from tests.harness.stores import flip_bit


@pytest.fixture
def backup_file(data_directory, tmp_path):
    return Path(create_backup("SHOP1", data_directory, tmp_path / "backups" / "monday").path)


def create_interrupting_callback(target_stage):
    def report_progress(stage, completed_count, total_count):
        if stage == target_stage:
            raise KeyboardInterrupt

    return report_progress


def test_backup_is_one_compacted_private_file(data_directory, backup_file):
    assert list(backup_file.parent.iterdir()) == [backup_file]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (backup_file, backup_file.parent)] == [0o600, 0o700]
    assert backup_file.stat().st_size < 1 << 20 < (data_directory / DATA_FILE).stat().st_size
    assert verify_backup(backup_file).messages == 4


def test_backup_is_overwritten_only_with_replace(data_directory, backup_file):
    original_inode = backup_file.stat().st_ino
    with pytest.raises(Conflict, match="--replace"):
        create_backup("SHOP1", data_directory, backup_file.parent)
    create_backup("SHOP1", data_directory, backup_file.parent, replace=True)
    assert backup_file.stat().st_ino != original_inode


@pytest.mark.parametrize("stage", ["Copying", "Checking records", "Sealing"])
def test_interrupted_backup_leaves_only_previous_backup(data_directory, backup_file, stage):
    original_content = backup_file.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        create_backup(
            "SHOP1", data_directory, backup_file.parent, replace=True, progress=create_interrupting_callback(stage)
        )
    assert list(backup_file.parent.iterdir()) == [backup_file]
    assert backup_file.read_bytes() == original_content


def test_damaged_store_never_replaces_backup(data_directory, backup_file):
    flip_bit(data_directory, b"order of salt")
    with pytest.raises(Corrupt, match="was not changed"):
        create_backup("SHOP1", data_directory, backup_file.parent, replace=True)
    assert verify_backup(backup_file).is_valid


def test_truncated_store_raises_corrupt(data_directory, tmp_path):
    os.truncate(data_directory / DATA_FILE, 20_000)
    with pytest.raises(Corrupt, match="The file is damaged"):
        create_backup("SHOP1", data_directory, tmp_path / "backup")
    with pytest.raises(Corrupt, match="The file is damaged"):
        restore_store("SHOP1", tmp_path / "new", data_directory)


def test_backup_with_damaged_messages_requires_accept_damage(populated_store, data_directory, tmp_path):
    flip_bit(data_directory, b"order of salt")
    backup = create_backup("SHOP1", data_directory, tmp_path / "backup")
    assert [finding.ids for finding in backup.verification.findings] == [[populated_store.ids.order]]
    with pytest.raises(Corrupt, match="--accept-damage"):
        restore_store("SHOP1", tmp_path / "new", tmp_path / "backup")
    assert restore_store("SHOP1", tmp_path / "new", tmp_path / "backup", accept_damage=True).verification.messages == 4


@pytest.mark.parametrize(
    "damage_file",
    [
        lambda path: path.write_bytes(path.read_bytes()[:8192] + bytes(40960) + path.read_bytes()[49152:]),
        lambda path: os.truncate(path, 500_000),
        lambda path: path.write_bytes(b""),
    ],
)
def test_damaged_backup_is_rejected_and_store_is_unchanged(data_directory, backup_file, damage_file):
    original_state = sorted(data_directory.iterdir()), (data_directory / DATA_FILE).stat().st_ino
    damage_file(backup_file)
    with pytest.raises(Corrupt, match="damaged"):
        restore_store("SHOP1", data_directory, backup_file.parent, accept_damage=True)
    with pytest.raises(Corrupt, match="damaged"):
        verify_backup(backup_file)
    assert (sorted(data_directory.iterdir()), (data_directory / DATA_FILE).stat().st_ino) == original_state


def test_store_of_other_node_is_rejected_under_any_file_name(data_directory, backup_file, tmp_path):
    with pytest.raises(NotFound, match="no backup of HQ, only of SHOP1"):
        restore_store("HQ", tmp_path / "hq", backup_file.parent)
    for source in (backup_file.rename(backup_file.with_name("HQ.backup")), data_directory):
        with pytest.raises(Conflict, match="store of SHOP1, not of HQ"):
            restore_store("HQ", tmp_path / "hq", source)
    assert not (tmp_path / "hq" / DATA_FILE).exists()
    with pytest.raises(Conflict, match="store of SHOP1, not of HQ"):
        create_backup("HQ", data_directory, tmp_path / "other")


def test_replaced_store_is_kept_and_restorable(data_directory, backup_file):
    flip_bit(data_directory, b"order of salt")
    replaced_directory = Path(restore_store("SHOP1", data_directory, backup_file).kept)
    assert verify_directory(data_directory).is_valid
    assert restore_store("SHOP1", data_directory, replaced_directory, keep=False, accept_damage=True).kept is None
    assert not verify_directory(data_directory).is_valid
    assert list(data_directory.glob("replaced-*")) == [replaced_directory]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make files for another user")
def test_files_created_by_root_belong_to_node_user(data_directory, backup_file, tmp_path):
    (data_directory / "store.mdb-lock").unlink()
    home = tmp_path / "home"
    home.mkdir()
    for path in (home, data_directory, *data_directory.iterdir()):
        os.chown(path, 4242, 4242)
    verify_directory(data_directory)
    restore_store("SHOP1", data_directory, backup_file)
    verify_directory(data_directory)
    restore_store("SHOP1", home / "var" / "SHOP1", backup_file)
    assert {path.stat().st_uid for path in (*data_directory.rglob("*"), *home.rglob("*"))} == {4242}
