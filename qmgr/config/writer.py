"""Changes the network file on disk: it is validated first, and then replaced atomically and durably."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from qmgr.api.local_socket import is_standby_running
from qmgr.config import pushed
from qmgr.config.document import Document
from qmgr.config.loading import BOM, parse_network, read_text
from qmgr.config.model import Network
from qmgr.config.names import normalize_nfc
from qmgr.errors import ConfigError, Conflict, Forbidden
from qmgr.platform import fsutil

#: Changes the document. It is also given the network that the file describes before the change.
Change = Callable[[Document, Network], None]


def edit_file(path: Path, change: Change) -> Network:
    """Apply `change`, and return the new network. If `change` raises or its result is invalid, nothing is written.

    Concurrent edits are serialized by a lock, so each sees the result of the previous one.
    """
    target_path = path.resolve()
    try:
        with fsutil.hold_directory_lock(target_path.parent):
            old_text = read_text(path)
            old_network = parse_network(old_text, path)
            _require_active(old_network)
            _reject_local_standby(old_network)
            document = create_document(old_network)
            original_text = document.text
            change(document, old_network)
            if document.text == original_text:
                return old_network
            newline = "\r\n" if old_text.partition("\n")[0].endswith("\r") else "\n"
            new_text = (BOM if old_text.startswith(BOM) else "") + document.text.replace("\n", newline)
            new_network = parse_network(new_text, path)
            fsutil.replace_files(target_path.parent, {target_path.name: new_text.encode()})
            return new_network
    except OSError as error:
        is_denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        advice = " It and its directory must be writable." if is_denied else ""
        raise ConfigError(f"{path} cannot be changed: {error.strerror}.{advice}") from None


def create_document(network: Network) -> Document:
    """Return an editable document of the network's text, normalized to NFC and LF line endings."""
    return Document(normalize_nfc(network.text).replace("\r\n", "\n"))


def _reject_local_standby(network: Network) -> None:
    """Raise `Forbidden` on a standby, whose edited file would replace the active instance's at the next failover."""
    for node in network.nodes.values():
        if node.ha and is_standby_running(node.data):
            raise Forbidden(
                f"This instance of {node.name} is a standby. Make this change on the active one. See: qmgr ha status"
            )


def _require_active(local_network: Network) -> None:
    """On a managed node, an edit of a file that a push has replaced would reactivate its outdated content."""
    manager = local_network.managed_by
    if manager is None:
        return
    # Every machine may use the same path for its data, so the manager's is identified by having no pushed file.
    manager_data = local_network.nodes[manager].data
    if os.path.isdir(manager_data) and not os.path.exists(manager_data / pushed.COPY_FILE):
        return
    for name in {node.data: node.name for node in local_network.nodes.values()}.values():
        if (active_network := pushed.load_active_network(local_network, name)).digest != local_network.digest:
            raise Conflict(
                f"This node runs {active_network.pushed}, and not {local_network.path}. Make this change on {manager}."
            )
