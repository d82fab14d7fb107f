"""Records the commands that change files, and not a node, in the audit logs of the nodes on this machine."""

import time

from qmgr.api import audit_spool
from qmgr.api.audit import MAX_TEXT_LENGTH, RecordCommand
from qmgr.cli import context
from qmgr.cli.output import print_line
from qmgr.client.sync import connect
from qmgr.config import Network
from qmgr.errors import QmgrError
from qmgr.platform import accounts


def record_command(network: Network, action: str, detail: str = "") -> None:
    """Record `action` on each node that has a data directory here. A stopped node records it when it starts.

    `detail` must hold no secret. If a node's record cannot be written, a warning is printed.
    """
    request = RecordCommand(action, detail.encode(errors="backslashreplace").decode()[:MAX_TEXT_LENGTH])
    local_nodes = context.list_local_nodes(network)
    # Every machine may use one path for its data, and only the node that runs here owns that directory.
    nodes_by_directory = {network.nodes[name].data: name for name in local_nodes}
    for data_directory, name in nodes_by_directory.items():
        is_shared = sum(network.nodes[other_name].data == data_directory for other_name in local_nodes) > 1
        try:
            with connect(network.path, context.get_node_name(network) if is_shared else name) as client:
                client.call(request)
        except QmgrError:
            command = audit_spool.SpooledCommand(
                time.time_ns() // 1_000_000, accounts.get_user_name(), request.action, request.detail
            )
            try:
                audit_spool.write_command(data_directory, command)
            except OSError as error:
                print_line(
                    f"This is not in the audit log in {data_directory}: {error.strerror}.", err=True, fg="yellow"
                )
