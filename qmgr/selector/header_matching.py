"""Evaluates a selector for a whole batch by decoding only the headers that it names. Scans use it."""

from collections.abc import Sequence
from typing import Any, Final, TypeAlias, TypedDict

import msgspec

from qmgr.api.limits import MAX_LABEL
from qmgr.api.properties import NATIVE_TAG
from qmgr.api.segment import HeaderColumns
from qmgr.codecs.metadata import DEDUPE_KEY_HEADER
from qmgr.selector.compiler import Selector
from qmgr_channels import bitmap

#: Identifiers with these prefixes may be something other than a header. See `build_selector_variables`.
_COMPUTED_PREFIXES: Final = ("JMS", "qmgr_")
#: Those of them that are a column of a segment.
_COLUMNS_BY_IDENTIFIER: Final = {
    DEDUPE_KEY_HEADER: "dedupe_keys",
    "JMSCorrelationID": "correlation_ids",
    "JMSXGroupID": "keys",
}
#: A batch whose cost, in the units of `qmgr.selector.matching`, may exceed this must be evaluated in steps.
_MAX_BATCH_COST: Final = 20_000
_NODES_PER_UNIT: Final = 3
_LIKE_COMPARISONS_PER_UNIT: Final = 512
_HEADER_BYTES_PER_UNIT: Final = 256
_FIRST_INDEX: Final[Sequence[int]] = (0,)
_EMPTY_MAP: Final = b"\x80"
_Scalar: TypeAlias = str | int | float | bool | None
_decode_columns: Final = msgspec.msgpack.Decoder(HeaderColumns).decode


def _create_header_decoder(names: frozenset[str]) -> "msgspec.msgpack.Decoder[Any]":
    """Return a decoder whose result has at least the headers `names`. It raises unless all its values are scalars."""
    if not all(map(str.isascii, names)):
        # msgspec can fail to match a key of a TypedDict that is not ASCII, and then silently skips that header.
        return msgspec.msgpack.Decoder(dict[str, _Scalar])
    create_type: Any = TypedDict
    return msgspec.msgpack.Decoder(create_type("SelectedHeaders", dict.fromkeys(names, _Scalar), total=False))


class HeaderMatcher:
    """Gives the results of `match_messages` several times faster, for native headers whose values are scalars."""

    def __init__(self, selector: Selector) -> None:
        self._evaluate = selector.evaluate
        self._columns = [item for item in _COLUMNS_BY_IDENTIFIER.items() if item[0] in selector.identifiers]
        header_names = selector.identifiers - _COLUMNS_BY_IDENTIFIER.keys()
        self._is_applicable = not any(name.startswith(_COMPUTED_PREFIXES) for name in header_names)
        label_cost = MAX_LABEL * selector.search_width / _LIKE_COMPARISONS_PER_UNIT
        self._message_cost = 1 + selector.node_count / _NODES_PER_UNIT + len(self._columns) * label_cost
        self._byte_cost = selector.search_width / _LIKE_COMPARISONS_PER_UNIT + 1 / _HEADER_BYTES_PER_UNIT
        self._decode = _create_header_decoder(selector.identifiers).decode

    def match_batch(self, encoded_segment: bytes | memoryview, mask: int) -> tuple[int, int] | None:
        """Return the mask of the matching messages of `mask` and the cost, or None if `match_messages` must decide."""
        if not self._is_applicable:
            return None
        try:
            columns = _decode_columns(encoded_segment)
            if columns.single_index is not None or (
                columns.properties and any(data and data[0] != NATIVE_TAG for data in columns.properties)
            ):
                return None
            headers = columns.headers
            if mask == 1:
                indexes, header_bytes = _FIRST_INDEX, len(headers[0] or b"") if headers else 0
            else:
                indexes, header_bytes = bitmap.to_indexes(mask), sum(map(len, filter(None, headers or ())))
            cost, matched_mask = self._message_cost * len(indexes) + self._byte_cost * header_bytes, 0
            if cost > _MAX_BATCH_COST:
                return None
            decode, evaluate, label_columns = self._decode, self._evaluate, self._columns
            for index in indexes:
                variables = decode((headers and headers[index]) or _EMPTY_MAP)
                if label_columns:
                    for name, column_name in label_columns:
                        labels = getattr(columns, column_name)
                        if labels and labels[index] is not None:
                            variables[name] = labels[index]
                if evaluate(variables) is True:
                    matched_mask |= 1 << index
        except (msgspec.DecodeError, ValueError, IndexError, RecursionError):
            return None
        return matched_mask, int(cost)
