"""Files that root creates for a node belong to the node's user, and root does not write through that user's links."""

import os

import pytest

from qmgr.api.tokens import CreateToken, RevokeToken, Scope
from qmgr.config import pushed
from qmgr.errors import StoreFailed
from qmgr.platform import fsutil
from tests.harness.files import ONE_NODE
from tests.harness.in_process import InProcessNode

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can create files for another user")

OWNER = 4242, 4243


def create_owned_directory(path):
    path.mkdir(exist_ok=True)
    os.chown(path, *OWNER)
    return path


def list_foreign_paths(directory):
    return [path.name for path in directory.rglob("*") if (path.lstat().st_uid, path.lstat().st_gid) != OWNER]


@pytest.mark.slow
def test_commands_run_as_root_create_files_for_directory_owner(network):
    net = network(ONE_NODE)
    create_owned_directory(net.directory)
    (hq,) = net.start("HQ")
    hq.client.put("ORDERS", b"x")
    hq.client.call(CreateToken("erp", Scope.READ))
    hq.client.call(RevokeToken("erp"))
    pushed.write_copy(hq.data, ONE_NODE, "push 1 from HQ", "digest")
    hq.run_cli("backup", net.directory / "backups" / "monday")
    hq.kill()
    (hq.data / "store.mdb-lock").unlink()
    hq.run_cli("verify")
    hq.run_cli("restore", net.directory / "backups" / "monday")
    hq.start()
    # The test harness, not qmgr, created these two files.
    assert sorted(list_foreign_paths(net.directory)) == ["HQ.log", "qmgr.toml"]


@pytest.mark.parametrize("name", ["qmgr.lock", "store.mdb", "store.mdb-lock", "journal"])
@pytest.mark.parametrize("kind", ["symbolic", "dangling", "hard"])
def test_store_does_not_write_through_link_of_directory_owner(tmp_path, name, kind):
    link = create_owned_directory(create_owned_directory(tmp_path / "var") / "HQ") / name
    target = tmp_path / "file of root"
    if kind != "dangling":
        target.touch()
    if kind == "hard":
        link.hardlink_to(target)
    else:
        link.symlink_to(target)
        os.lchown(link, *OWNER)
    with pytest.raises(StoreFailed, match="is a link that uid 4242 controls"):
        InProcessNode(tmp_path, "insecure = true\n[nodes.HQ]\n")
    assert not target.exists() if kind == "dangling" else (target.read_bytes(), target.stat().st_uid) == (b"", 0)


def test_directory_symlink_is_followed_only_if_its_owner_owns_target(tmp_path):
    (tmp_path / "private").mkdir()
    create_owned_directory(tmp_path / "owned")
    for name in "private", "owned":
        (tmp_path / f"to {name}").symlink_to(name)
        os.lchown(tmp_path / f"to {name}", *OWNER)
    with pytest.raises(PermissionError):
        fsutil.ensure_directory(tmp_path / "to private" / "HQ")
    fsutil.ensure_directory(tmp_path / "to owned" / "HQ")
    assert list((tmp_path / "private").iterdir()) == []
    assert (tmp_path / "owned" / "HQ").stat().st_uid == OWNER[0]


def test_node_certificate_gets_directory_owner_and_ca_key_does_not(network):
    net = network('[nodes.HQ]\ntls_dir = "certificates/HQ"\n')
    create_owned_directory(net.directory)
    net.issue_certificates()
    assert (net.directory / "certificates/HQ/node.key").exists() and list_foreign_paths(
        net.directory / "certificates"
    ) == []
    assert (net.directory / "tls/ca.key").stat().st_uid == 0
