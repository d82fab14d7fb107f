"""Which network file an instance runs when it takes over: its own, or the one in the store."""

import os
import time

import pytest

from qmgr import config
from qmgr.broker.log import Log
from qmgr.ha.network_file import record_active_file, update_own_file
from qmgr.store.environment import Environment
from qmgr.store.store import Store

FIRST_TEXT = "insecure = true\n[nodes.HQ]\n"
SECOND_TEXT = FIRST_TEXT + "queues.SECOND = {}\n"
THIRD_TEXT = FIRST_TEXT + "queues.THIRD = {}\n"


@pytest.fixture
def path(tmp_path):
    """The file of an instance that has run with `FIRST_TEXT`, and then with `SECOND_TEXT`."""
    path, store = tmp_path / "qmgr.toml", Store(tmp_path / "data", "HQ", Environment())
    for text in FIRST_TEXT, SECOND_TEXT:
        path.write_text(text)
        record_active_file(store, config.load_network(path))
    store.commit(checkpoint=True)
    store.close()
    return path


def take_over_with_file(path, text, age_seconds=-3600, was_standby=False):
    """Return the text of the file after the takeover, and that of the copy, if there is one."""
    if was_standby:
        (path.parent / "data" / "network-digest").unlink()
    path.write_text(text)
    os.utime(path, (time.time() - age_seconds,) * 2)
    assert update_own_file(path.parent / "data", path, Log("HQ", time.monotonic)) is None
    replaced_path = path.with_name("qmgr.toml.replaced")
    return path.read_text(), replaced_path.read_text() if replaced_path.exists() else None


def test_revert_on_the_instance_that_had_the_stored_file_is_kept(path):
    assert take_over_with_file(path, FIRST_TEXT) == (FIRST_TEXT, None)


def test_old_file_from_an_image_is_replaced(path):
    assert take_over_with_file(path, FIRST_TEXT, age_seconds=3600) == (SECOND_TEXT, FIRST_TEXT)


def test_outdated_file_of_a_standby_is_replaced_and_can_then_be_reverted(path):
    assert take_over_with_file(path, FIRST_TEXT, was_standby=True) == (SECOND_TEXT, FIRST_TEXT)
    assert take_over_with_file(path, FIRST_TEXT)[0] == FIRST_TEXT


def test_new_edit_on_a_standby_keeps_a_copy_of_the_file_that_it_overrides(path):
    assert take_over_with_file(path, THIRD_TEXT, was_standby=True) == (THIRD_TEXT, SECOND_TEXT)
