"""File permissions deny other users access to the keys, the store and the local socket."""

import grp
import os
import stat
import subprocess
import sys

import pytest

from tests.harness.files import ONE_NODE

TLS_CONFIG = ONE_NODE.replace("insecure = true", "")

# Runs in the parent of the data directory, because other users cannot traverse pytest's temporary directories.
ACCESS_CHECK_SCRIPT = """
import os, socket, sys
os.setgroups([])
os.setgid(int(sys.argv[1]))
os.setuid(4242)
if socket.socket(socket.AF_UNIX).connect_ex("HQ/qmgr.sock") == 0:
    print("socket")
print(*(name for name in sys.argv[2:] if os.access(f"HQ/{name}", os.R_OK)))
"""


@pytest.fixture(scope="module")
def hq(module_network):
    net = module_network(TLS_CONFIG)
    net.issue_certificates()
    net["HQ"].data.parent.mkdir(mode=0o755)
    return net["HQ"].start(umask=0)


def set_socket_group(hq, group_id):
    group_setting = "" if group_id is None else f'group = "{grp.getgrgid(group_id).gr_name}"\n'
    hq.network.write(TLS_CONFIG.replace("[nodes.HQ]\n", f"[nodes.HQ]\n{group_setting}"))
    hq.reload()


def get_non_owner_permissions(paths):
    return {path.name: mode for path in paths if (mode := stat.S_IMODE(path.stat().st_mode) & 0o077)}


def test_keys_store_and_socket_are_owner_only_with_umask_0(hq):
    keys = list(hq.network.directory.rglob("*.key"))
    assert len(keys) == 2
    assert get_non_owner_permissions([*keys, hq.data, *hq.data.iterdir()]) == {}


def test_group_setting_grants_access_to_socket_only(hq):
    set_socket_group(hq, os.getgid())
    assert get_non_owner_permissions([hq.data, *hq.data.iterdir()]) == {"HQ": 0o010, "qmgr.sock": 0o060}
    set_socket_group(hq, None)
    assert get_non_owner_permissions(hq.data.iterdir()) == {}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_other_user_has_access_only_through_configured_group(hq):
    file_names = [path.name for path in hq.data.iterdir() if path.is_file()]

    def list_accessible_files(group_id):
        command = [sys.executable, "-c", ACCESS_CHECK_SCRIPT, str(group_id), *file_names]
        return subprocess.run(command, cwd=hq.data.parent, capture_output=True, text=True, check=True).stdout.split()

    group_id = next(group.gr_gid for group in grp.getgrall() if group.gr_gid)
    assert list_accessible_files(group_id) == []
    set_socket_group(hq, group_id)
    assert (list_accessible_files(group_id), list_accessible_files(4242)) == (["socket"], [])
    set_socket_group(hq, None)
    assert list_accessible_files(group_id) == []
