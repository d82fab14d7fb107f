"""The network file while a sequence of definitions is applied to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qmgr.config import Network
from qmgr.config.document import Document
from qmgr.errors import Conflict, NotFound
from qmgr.mqsc import keywords
from qmgr.mqsc.parameters import Parameters

#: Keys of a table in the file. None removes one.
Values = dict[str, Any]


class UnresolvedReference(NotFound):
    """The definition needs an object that a later line may define."""


@dataclass(frozen=True)
class WorkingCopy:
    document: Document
    #: The network before these definitions. Between two statements the document may be invalid.
    network: Network
    node: str
    #: The peer of channels for which the script does not identify one.
    default_peer: str | None
    #: For each transmission queue, the nodes that the script's remote queues send through it.
    nodes_by_xmitq: Mapping[str, set[str]]

    def get_node_table(self, node: str) -> Values | None:
        """Return a node's keys as written, or None if the document lacks the node."""
        return self.document.get_table(("nodes", node))

    def get_queue_table(self, name: str, node: str) -> Values | None:
        """Return a queue's keys as written, or None. An implicit queue, such as an inbox, has no keys."""
        table = self.document.get_table(("nodes", node, "queues", name))
        return {} if table is None and self.is_implicit(name, node) else table

    def is_implicit(self, name: str, node: str) -> bool:
        """Return whether `node` has the queue `name` without declaring it."""
        return node in self.network.nodes and name in self.network.get_implicit_queues(node)

    def get_channel_table(self, name: str) -> Values | None:
        """Return the keys of this node's channel `name` as written, or None."""
        return self.document.get_table(("nodes", self.node, "channels", name))


def get_initial_values(
    parameters: Parameters, existing_values: Values | None, template: Values | None, keys: tuple[str, ...]
) -> Values:
    """Return the values that DEFINE starts from: none, or those of LIKE's object. REPLACE resets only `keys`."""
    if not parameters.read_flag("REPLACE") and existing_values is not None:
        raise Conflict(f"{parameters.read_name()} already exists. Add REPLACE, or use ALTER.")
    template_name = parameters.read_reference("LIKE")
    if template_name and template is None:
        if not keywords.is_built_in(template_name):
            raise UnresolvedReference(f"LIKE names {template_name}, and there is no such {parameters.statement.kind}.")
        parameters.add_note(f"{template_name} is one of IBM MQ's own objects, so the defaults apply.")
    return dict.fromkeys(keys) | {key: value for key, value in (template or {}).items() if key in keys}
