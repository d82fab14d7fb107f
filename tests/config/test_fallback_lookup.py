import pytest

from qmgr.api import local_socket
from qmgr.config.fallback_lookup import find_running_node

NETWORK_FILE = '[nodes.HQ]\ndata = "here"\n[nodes.SHOP]\n'


@pytest.mark.parametrize("name", ["HQ", None])
@pytest.mark.parametrize("invalid_line", ["adress = 1", "address = hq:1414\nvia = ", "[nodes.HQ]", "[nodes.X"])
def test_running_node_is_found_despite_invalid_file(tmp_path, monkeypatch, invalid_line, name):
    monkeypatch.delenv("QMGR_NODE", raising=False)
    path = tmp_path / "qmgr.toml"
    path.write_text(NETWORK_FILE.replace("[nodes.SHOP]", f"{invalid_line}\n[nodes.SHOP]"))
    (tmp_path / "here").mkdir()
    assert find_running_node(path, name) is None
    (tmp_path / "here" / local_socket.NAME).touch()
    assert find_running_node(path, name) == ("HQ", tmp_path / "here")
    assert find_running_node(path, "SHOP") is None
