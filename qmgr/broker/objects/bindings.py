"""Bindings and exchanges in memory: which bindings of an exchange match a message."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from qmgr.api.objects import ExchangeType
from qmgr.broker.objects.arguments import normalize_value
from qmgr.broker.objects.dropped_publishes import DroppedPublishes
from qmgr.broker.objects.records import BindingRecord, ExchangeRecord
from qmgr.broker.objects.topic_trie import TopicTrie
from qmgr.errors import BadRequest
from qmgr.selector import compile_selector


class RoutedMessage(Protocol):
    """The parts of a message that a binding may depend on, apart from its routing key."""

    @property
    def client_id(self) -> str | None:
        """The id of the client that publishes the message, if it has one."""

    def get_headers(self) -> Mapping[str, Any]:
        """Return the message's headers."""

    def get_selector_variables(self) -> Mapping[str, Any]:
        """Return the values of the identifiers that a selector may use."""


class Binding:
    """A binding, with its compiled conditions. The constructor raises `BadRequest` for an invalid selector."""

    def __init__(self, record: BindingRecord, *, matches_headers: bool) -> None:
        """`matches_headers` means that the arguments of `record` are conditions on a message's headers."""
        self.record = record
        self._selector = compile_selector(record.selector) if record.selector else None
        self._expected_headers: dict[str, Any] | None = None
        mode = record.arguments.get("x-match", "all") if matches_headers else "all"
        self._combine_results = any if mode.startswith("any") else all
        if matches_headers and record.arguments:
            self._expected_headers = {
                name: value
                for name, value in record.arguments.items()
                if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
            }
        #: Whether `accepts_message` can return False.
        self.has_conditions = (self._selector, self._expected_headers, record.excluded_client_id) != (None, None, None)

    def accepts_message(self, message: RoutedMessage) -> bool:
        """Return whether `message` meets the conditions on its publisher, its headers and its selector variables."""
        excluded_client_id = self.record.excluded_client_id
        if excluded_client_id is not None and message.client_id == excluded_client_id:
            return False
        if self._expected_headers is not None:
            headers = message.get_headers()
            results = (_has_header(headers, name, value) for name, value in self._expected_headers.items())
            if not self._combine_results(results):
                return False
        return self._selector is None or self._selector.matches(message.get_selector_variables())


def _has_header(headers: Mapping[str, Any], name: str, expected_value: object) -> bool:
    """Return whether the header `name` has `expected_value`. None matches any value."""
    if name not in headers or expected_value is None:
        return name in headers
    try:
        value = normalize_value(headers[name])
    except BadRequest:
        # It is nested more deeply than any argument.
        return False
    return bool(value == expected_value) and isinstance(value, bool) == isinstance(expected_value, bool)


class Exchange:
    """An exchange, with an index of the bindings of which it is the source."""

    def __init__(self, record: ExchangeRecord) -> None:
        self.record = record
        #: An ordered set.
        self.bindings: dict[Binding, None] = {}
        #: The messages published since the node started, and those among them that reached no queue.
        self.published_count = 0
        self.unroutable_count = 0
        self.dropped_publishes = DroppedPublishes()
        self._bindings_by_key: dict[str, list[Binding]] = {}
        self._trie: TopicTrie[Binding] = TopicTrie()

    def add_binding(self, binding: Binding) -> None:
        """Add `binding` to the index."""
        self.bindings[binding] = None
        if self.record.type is ExchangeType.DIRECT:
            self._bindings_by_key.setdefault(binding.record.routing_key, []).append(binding)
        elif self.record.type is ExchangeType.TOPIC:
            self._trie.add_value(binding.record.routing_key, binding)

    def remove_binding(self, binding: Binding) -> None:
        """Remove `binding` from the index."""
        del self.bindings[binding]
        routing_key = binding.record.routing_key
        if self.record.type is ExchangeType.DIRECT:
            self._bindings_by_key[routing_key].remove(binding)
            if not self._bindings_by_key[routing_key]:
                del self._bindings_by_key[routing_key]
        elif self.record.type is ExchangeType.TOPIC:
            self._trie.remove_value(routing_key, binding)

    def find_bindings(self, routing_key: str) -> Iterable[Binding]:
        """Return the bindings that match `routing_key`. The caller checks their other conditions."""
        if self.record.type is ExchangeType.DIRECT:
            return self._bindings_by_key.get(routing_key, ())
        return self._trie.find_values(routing_key) if self.record.type is ExchangeType.TOPIC else self.bindings
