"""The paths of messages. `via` arranges the nodes in trees, and the trees' roots connect directly or through a hub."""

from collections.abc import Callable, Mapping
from typing import Final

from qmgr.config import names, readers
from qmgr.config.model import Node
from qmgr.config.readers import InvalidKey

MAX_VIA_CHAIN_LENGTH: Final = 8


class HopGraph:
    """The network's graph, regardless of which nodes can dial each other."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        #: For each node: itself, its via, that node's via, and so on.
        self.chains = {name: _build_via_chain(name, nodes) for name in nodes}
        #: The root that forwards messages between some of the other roots. See `set_hub`.
        self.hub: str | None = None
        self._uses_hub: Callable[[str, str], bool] = lambda first_root, second_root: False

    def set_hub(self, hub: str, uses_hub: Callable[[str, str], bool]) -> None:
        """Route through the root `hub` between each two other roots for which the symmetric `uses_hub` is true."""
        self.hub, self._uses_hub = hub, uses_hub

    def is_relayed(self, first_root: str, second_root: str) -> bool:
        """Return whether the path between two different roots passes through the hub."""
        return self.hub not in (first_root, second_root) and self._uses_hub(first_root, second_root)

    def get_root(self, node: str) -> str:
        """Return the last node of the `via` chain that starts at `node`."""
        return self.chains[node][-1]

    def are_roots(self, first_node: str, second_node: str) -> bool:
        """Return whether neither node has a `via`."""
        return len(self.chains[first_node]) == len(self.chains[second_node]) == 1

    def get_next_hop(self, node: str, target: str) -> str:
        """Return the next node on the path from `node` to `target`, or `node` if it is the target."""
        chain, own_chain = self.chains[target], self.chains[node]
        if node in chain:
            return chain[max(chain.index(node) - 1, 0)]
        if len(own_chain) > 1:
            return own_chain[1]
        return self.hub if self.hub and self.is_relayed(node, chain[-1]) else chain[-1]

    def are_adjacent(self, first_node: str, second_node: str) -> bool:
        """Return whether the path between two nodes has no hop."""
        return first_node != second_node and self.get_next_hop(first_node, second_node) == second_node


def _build_via_chain(name: str, nodes: Mapping[str, Node]) -> tuple[str, ...]:
    chain = [name]
    while (via := nodes[chain[-1]].via) is not None:
        key = ("nodes", chain[-1], "via")
        readers.require_known("node", via, nodes, key)
        if via in chain:
            raise InvalidKey(key, f"The via settings form a loop: {' -> '.join([*chain, via])}. Remove one via.")
        chain.append(via)
        if len(chain) > MAX_VIA_CHAIN_LENGTH:
            raise InvalidKey(
                key,
                f"A chain of via has at most {MAX_VIA_CHAIN_LENGTH} nodes: {names.format_names(chain)} is too long.",
            )
    return tuple(chain)
