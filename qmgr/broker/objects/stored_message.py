"""Presents a stored message to the conditions of bindings."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from qmgr.api.segment import Segment
from qmgr_channels.envelope import Envelope


class StoredMessage:
    """The `RoutedMessage` of the message at `index` in `segment`. It decodes each part at its first use.

    The codecs are imported late, so that a node which routes no stored message never loads them.
    """

    def __init__(
        self, segment: Segment, index: int, envelope: Envelope, priority: int, headers: Mapping[str, Any] | None = None
    ) -> None:
        """`headers` replaces the stored headers."""
        self._segment = segment
        self._index = index
        self._envelope = envelope
        self._priority = priority
        self._headers = headers
        #: A binding to a message class identifies the publisher by its system.
        self.client_id = envelope.get_part(index).source if headers is None else None

    def get_headers(self) -> Mapping[str, Any]:
        """Return the headers. Raises `Corrupt`."""
        return self._headers_and_key[0] if self._headers is None else self._headers

    def get_routing_key(self) -> str:
        """Return the routing key that the message was published with, or "". Raises `Corrupt`."""
        return self._headers_and_key[1]

    def get_selector_variables(self) -> Mapping[str, Any]:
        """Return the values of the identifiers that a selector may use."""
        return self._variables

    @cached_property
    def _headers_and_key(self) -> tuple[Mapping[str, Any], str]:
        from qmgr.codecs.stored import read_headers_and_properties

        headers, properties = read_headers_and_properties(self._segment, self._index)
        return headers, properties.routing_key or ""

    @cached_property
    def _variables(self) -> Mapping[str, Any]:
        from qmgr.codecs.selector_variables import build_selector_variables

        variables = build_selector_variables(self._segment, self._index, self._envelope, self._priority)
        return {**(self._headers or {}), **variables}
