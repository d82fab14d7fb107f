"""Verifies and damages a node's store from outside its daemon."""

from qmgr.maintenance.verify import verify_directory
from qmgr.store.files import DATA_FILE


def assert_store_valid(*nodes):
    for node in nodes:
        assert verify_directory(node.data).findings == []


def flip_bit(path, marker):
    """Damage every copy of `marker` in a file, or in a stopped node's store."""
    path = path / DATA_FILE if path.is_dir() else path
    content = path.read_bytes()
    assert marker in content
    path.write_bytes(content.replace(marker, bytes([marker[0] ^ 1]) + marker[1:]))
