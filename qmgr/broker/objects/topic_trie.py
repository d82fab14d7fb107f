"""Matches routing keys against the patterns of a topic exchange.

A key and a pattern consist of words that are separated by dots. In a pattern, `*` matches one word, and `#` any number
of words. A match follows all paths of the trie at once, so it visits each node at most once for each word of the key.
"""

from typing import Generic, TypeVar

T = TypeVar("T")


class _TrieNode(Generic[T]):
    __slots__ = ("children", "is_repeating", "values")

    def __init__(self, *, is_repeating: bool = False) -> None:
        self.children: dict[str, _TrieNode[T]] = {}
        #: The node's word is `#`.
        self.is_repeating = is_repeating
        #: An ordered set of the values whose pattern ends here.
        self.values: dict[T, None] = {}


class TopicTrie(Generic[T]):
    """A set of values, each under a pattern."""

    def __init__(self) -> None:
        self._root: _TrieNode[T] = _TrieNode()

    def add_value(self, pattern: str, value: T) -> None:
        """Add `value` under `pattern`."""
        node = self._root
        for word in _split_words(pattern):
            if word not in node.children:
                node.children[word] = _TrieNode(is_repeating=word == "#")
            node = node.children[word]
        node.values[value] = None

    def remove_value(self, pattern: str, value: T) -> None:
        """Remove `value`, which must have been added under `pattern`, and the nodes that this leaves empty."""
        words, path = _split_words(pattern), [self._root]
        for word in words:
            path.append(path[-1].children[word])
        del path[-1].values[value]
        while words and not path[-1].values and not path[-1].children:
            path.pop()
            del path[-1].children[words.pop()]

    def find_values(self, routing_key: str) -> list[T]:
        """Return the values whose pattern matches `routing_key`."""
        nodes = _add_repeating_children([self._root])
        for word in _split_words(routing_key):
            next_nodes = [node for node in nodes if node.is_repeating]
            for edge in (word, "*"):
                next_nodes += [node.children[edge] for node in nodes if edge in node.children]
            nodes = _add_repeating_children(next_nodes)
        return [value for node in nodes for value in node.values]


def _add_repeating_children(nodes: list[_TrieNode[T]]) -> dict[_TrieNode[T], None]:
    """Return the distinct `nodes`, with those that are reached from them when `#` matches no word."""
    reachable_nodes: dict[_TrieNode[T], None] = {}
    for start_node in nodes:
        node: _TrieNode[T] | None = start_node
        while node and node not in reachable_nodes:
            reachable_nodes[node] = None
            node = node.children.get("#")
    return reachable_nodes


def _split_words(text: str) -> list[str]:
    return text.split(".") if text else []
