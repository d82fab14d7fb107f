"""The operators' endpoints that do more than pass one request to the broker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import msgspec
import trio
from msgspec.structs import asdict

from qmgr.api import headers
from qmgr.api.audit import RecordCommand
from qmgr.api.operating import ChangeCopies, ListMessages, Reload, ShowMessage, build_change_request, build_list_request
from qmgr.api.reports import Changed, MessageInfo
from qmgr.config import Network, load_network, names
from qmgr.protocols.http.endpoint import NoParams
from qmgr.protocols.http.request_context import RequestContext
from qmgr.protocols.http.schemas import split_body_fields
from qmgr.routing.routes import RouteRow
from qmgr_channels.envelope import Name

#: `MessageInfo`, with its headers and body in the form in which a get returns them.
StoredMessage: Final[Any] = msgspec.defstruct(
    "StoredMessage",
    [
        *(
            (field.name, field.type)
            for field in msgspec.structs.fields(MessageInfo)
            if field.name not in ("packed_headers", "body")
        ),
        ("headers", dict[str, Any]),
        # The names of the headers whose values are or contain bytes, which JSON has as base64.
        ("binary_headers", list[str]),
        ("body", str | None),
        ("body_base64", bytes | None),
    ],
    rename={"message_class": "class"},
)


StoredCopies: Final[Any] = list[StoredMessage]


class StoredMessages(msgspec.Struct):
    messages: list[StoredMessage]
    #: Pass it as `after` for the next page.
    next: str | None
    #: The others are as in `MessagePage`.
    previous: str | None
    total: int | None
    scanned: int | None
    unreadable: int


class MessageChange(ChangeCopies):
    """Acts on the messages with these ids or, with none, on all in `queue` that match.

    With `ids`, `destination` and `copy` select one copy, and `status` and `attempts` are preconditions on it.
    """


class RouteParams(msgspec.Struct):
    message_class: Name = msgspec.field(name="class")
    source: Name
    destination: Name


async def list_messages(context: RequestContext, request: ListMessages) -> StoredMessages:
    """Return one page of a queue's messages."""
    page = await context.call(build_list_request(request))
    messages = list(map(to_stored_message, page.messages))
    return StoredMessages(messages, page.next, page.previous, page.total, page.scanned, page.unreadable)


async def show_message(context: RequestContext, request: ShowMessage) -> list[object]:
    """Return each stored copy of one message."""
    return list(map(to_stored_message, await context.call(request)))


async def change_messages(context: RequestContext, params: NoParams, change: MessageChange) -> Changed:
    """Retry, cancel, delete or move the selected messages."""
    return await context.call(build_change_request(change))


async def list_routes(context: RequestContext, params: NoParams) -> list[RouteRow]:
    """Return the active route table."""
    return context.handler_context.routes.list_rows()


async def add_route(context: RequestContext, route: RouteParams) -> list[RouteRow]:
    """Add `route` to the network file, reload it, and return the new route table."""
    return await _edit_routes(context, route, "add_route")


async def remove_route(context: RequestContext, route: RouteParams) -> list[RouteRow]:
    """Remove `route` from the network file, reload it, and return the new route table."""
    return await _edit_routes(context, route, "remove_route")


async def _edit_routes(context: RequestContext, route: RouteParams, action: str) -> list[RouteRow]:
    def edit_file(path: Path) -> bool:
        # tomlkit is slow to import, and most nodes never edit their network file.
        from qmgr.config import edit

        editor: Callable[..., Network] = getattr(edit, action)
        previous_digest = load_network(path).digest
        route_names = map(names.normalize_nfc, (route.message_class, route.source, route.destination))
        return editor(path, *route_names).digest != previous_digest

    broker = context.broker
    client = context.client
    broker.log.log_event("operator request", who=context.identity.session.principal, request=f"{action} {route!r}")
    if await trio.to_thread.run_sync(edit_file, broker.network.path):
        detail = f"class={route.message_class} source={route.source} destination={route.destination}"
        await client.call(RecordCommand(action.replace("_", " "), detail))
    await client.call(Reload())
    return broker.context.routes.list_rows()


def to_stored_message(info: MessageInfo) -> Any:
    """Return `info` as a `StoredMessage`."""
    fields = asdict(info)
    fields["headers"] = headers.decode(fields.pop("packed_headers"))
    fields["binary_headers"] = [name for name, value in fields["headers"].items() if _contains_bytes(value)]
    fields["body"], fields["body_base64"] = split_body_fields(info.body)
    return StoredMessage(**fields)


def _contains_bytes(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_bytes, value.values()))
    return any(map(_contains_bytes, value)) if isinstance(value, list) else isinstance(value, bytes)
