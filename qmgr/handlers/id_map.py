"""Handlers for each system's durable map from external ids to local ids."""

from xxhash import xxh3_128_hexdigest

from qmgr.api.limits import MAX_LABEL
from qmgr.api.messaging import LookUpId, MapId
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.errors import NoSpace, TooLarge
from qmgr.handlers.targets import require_system
from qmgr.store.key_value import KeyValueTable
from qmgr.store.subqueues import encode_record


def get_local_id(context: HandlerContext, request: LookUpId, call: Call) -> str | None:
    """Return the local id that `request.external` maps to, or None."""
    return _open_id_map(context, request).get(request.external)


def set_local_id(context: HandlerContext, request: MapId, call: Call) -> None:
    """Map `request.external` to `request.local`, or delete the mapping if `request.local` is None."""
    id_map = _open_id_map(context, request)
    if request.local is None:
        id_map.delete(request.external)
        return
    reason = context.store.capacity.get_rejection_reason(2 * MAX_LABEL)
    if reason:
        raise NoSpace(f"{context.name} cannot record the id: {reason}.")
    id_map.put(request.external, request.local)


def _open_id_map(context: HandlerContext, request: LookUpId | MapId) -> KeyValueTable[str]:
    require_system(context, request.system)
    size = len(request.external.encode())
    if size > MAX_LABEL:
        raise TooLarge(f"The external id has {size:,} bytes in UTF-8, and the maximum is {MAX_LABEL}.")
    return KeyValueTable(
        context.store.db, "ids " + xxh3_128_hexdigest(encode_record((request.system, request.kind))), str
    )
