"""Applies an edit of the network file to the nodes on this machine, and reports everything that this applies."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from qmgr.api.edits import ListPendingEdits, PendingEdits
from qmgr.api.operating import Reload
from qmgr.cli import audit_notes, context
from qmgr.cli.output import print_json, print_line
from qmgr.client.sync import connect
from qmgr.config import Network
from qmgr.config.names import format_names
from qmgr.errors import Forbidden, NodeNotRunning, QmgrError

_MAX_LISTED_EDITS: Final = 20


@dataclass
class OtherEdits:
    """The edits that were saved in the file before a command's own, and that its reload or push takes along."""

    network: Network
    #: By node, as they were before the command.
    pending_edits: dict[str, PendingEdits] = field(default_factory=dict)

    @classmethod
    def from_nodes(cls, network: Network, nodes: list[str]) -> "OtherEdits":
        """Ask those of `nodes` that run. Call this before the edit."""
        replies = {name: _fetch_pending_edits(network, name) for name in nodes}
        return cls(network, {name: reply for name, reply in replies.items() if reply})

    def has_pushed(self) -> bool:
        """Return whether the managing node has pushed the file since `from_nodes`."""
        manager = self.network.managed_by
        if manager is None or manager not in self.pending_edits:
            return False
        current_edits = _fetch_pending_edits(self.network, manager)
        return current_edits is not None and current_edits.push != self.pending_edits[manager].push

    def list_edits(self, is_pushed: bool) -> list[str]:
        """Return the edits that a reload has applied and, with `is_pushed`, those that the push has sent."""
        replies = self.pending_edits.values()
        edits = [edit for reply in replies for edit in reply.unapplied + (reply.unpushed if is_pushed else [])]
        return list(dict.fromkeys(edits))

    def print_edits(self, is_pushed: bool, *, err: bool = False) -> None:
        """Print the result of `list_edits`, unless it is empty."""
        if edits := self.list_edits(is_pushed):
            verb = "applied and pushed" if is_pushed else "applied"
            text = (
                f"This also {verb} other edits that were saved in the file: {format_names(edits, _MAX_LISTED_EDITS)}."
            )
            print_line(text, err=err, fg="yellow")


def run_edit(
    edit_file: Callable[[Path], Network], action: str, detail: str, texts: tuple[str, str], as_json: bool
) -> None:
    """Edit the file, record `action` and `detail` in the audit log, reload the local nodes, and print the result.

    `texts` has the sentence for a change, and the one for a file that needed none.
    """
    old_network = context.load_network()
    # Reject an unknown --node before editing the file.
    context.get_explicit_node(old_network)
    _require_local_manager(old_network)
    other_edits = OtherEdits.from_nodes(old_network, context.list_local_nodes(old_network))
    new_network = edit_file(old_network.path)
    is_changed = new_network.digest != old_network.digest
    if is_changed:
        audit_notes.record_command(new_network, action, detail)
    reloaded_nodes = _reload_local_nodes(new_network)
    is_pushed = other_edits.has_pushed()
    if as_json:
        print_json(
            {
                "changed": is_changed,
                "digest": new_network.digest,
                "reloaded": reloaded_nodes,
                "pushed": is_pushed,
                "other_edits": other_edits.list_edits(is_pushed),
            }
        )
        return
    print_line(texts[0] if is_changed else texts[1])
    print_line(
        f"Reloaded {format_names(reloaded_nodes)}."
        if reloaded_nodes
        else "No node is running here, so none is reloaded."
    )
    if is_pushed:
        print_line(f"{new_network.managed_by} has pushed the file to the other nodes. See: qmgr config status")
    elif is_changed and len(reloaded_nodes) < len(new_network.nodes):
        remedy = "qmgr config push" if new_network.managed_by else "copy it there, and run qmgr reload"
        print_line(f"Nodes on other machines need the new file too: {remedy}")
    other_edits.print_edits(is_pushed)


def _fetch_pending_edits(network: Network, name: str) -> PendingEdits | None:
    # The node may be stopped, or still run release 0.1.0. The reload reports any other error.
    with suppress(QmgrError), connect(network.path, name) as client:
        return client.call(ListPendingEdits())
    return None


def _require_local_manager(network: Network) -> None:
    """Raise `Forbidden` on a managed node, where the next push would silently discard the change."""
    local_nodes, manager = context.list_local_nodes(network), network.managed_by
    if local_nodes and manager and manager not in local_nodes:
        raise Forbidden(f"{manager} manages the routes of {format_names(local_nodes)}. Make this change on {manager}.")


def _reload_local_nodes(network: Network) -> list[str]:
    reloaded_nodes = []
    for name in context.list_local_nodes(network):
        try:
            with suppress(NodeNotRunning), connect(network.path, name) as client:
                client.call(Reload())
                reloaded_nodes.append(name)
        except QmgrError as error:
            error.add_note(f"The file is changed, but {name} has not applied it.")
            raise
    return reloaded_nodes
