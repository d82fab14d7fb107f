"""The table of the HTTP server's endpoints."""

from typing import Any, Final

from qmgr.api import operating as api
from qmgr.api.audit import ListAudit
from qmgr.api.bridges import ListBridges, StartBridges, StopBridges
from qmgr.api.connections import CloseConnections, ListConnections, ListConsumers
from qmgr.api.ha import GetHaStatus
from qmgr.api.incidents import ClearIncident, ListIncidents
from qmgr.api.reports import Changed, TraceInfo
from qmgr.api.tokens import ListTokens, RevokeToken, TokenInfo
from qmgr.protocols.http import (
    admin,
    consume,
    download,
    fleet,
    lookups,
    message_fields,
    monitoring,
    objects,
    openapi,
    produce,
    search,
    settlement,
    transactions,
)
from qmgr.protocols.http.admin import RouteParams
from qmgr.protocols.http.console import handlers as console
from qmgr.protocols.http.endpoint import Endpoint, Forwarder, NoParams, make_endpoint
from qmgr.protocols.http.lookups import ExternalIdParams, LocalId
from qmgr.protocols.http.produce import (
    BATCH_HEADERS,
    MESSAGE_HEADERS,
    REQUEST_HEADERS,
    PublishParams,
    PutParams,
    RegisterParams,
    ReplyParams,
    RequestParams,
)
from qmgr.protocols.http.request_context import RequestContext
from qmgr.protocols.http.response import BINARY_MEDIA_TYPE
from qmgr.protocols.http.schemas import DeliveredMessage, DeliveredMessages, MessageId, MessageIds, NewMessages
from qmgr.routing.routes import RouteRow

FORWARDERS: Final[list[Forwarder]] = [fleet.NODE_FORWARDER]

_MESSAGE_OPTIONS: Final[dict[str, Any]] = {"body": bytes, "reply": MessageId, "headers": MESSAGE_HEADERS}
_BATCH_OPTIONS: Final[dict[str, Any]] = {"body": NewMessages, "reply": MessageIds, "headers": BATCH_HEADERS}
_ID_PATH: Final = "/v1/ids/{system}/{kind}/{external}"
_ROUTE_PATH: Final = "/v1/routes/{class}/{source}/{destination}"

_MESSAGING_ENDPOINTS: Final = [
    Endpoint(
        "POST",
        "/v1/queues/{queue}/messages",
        "Put a message",
        "use",
        produce.store_message,
        PutParams,
        **_MESSAGE_OPTIONS,
    ),
    Endpoint(
        "POST", "/v1/queues/{queue}/batch", "Put a batch", "use", produce.store_batch, PutParams, **_BATCH_OPTIONS
    ),
    Endpoint(
        "POST",
        "/v1/publish/{class}",
        "Publish a message",
        "use",
        produce.store_message,
        PublishParams,
        **_MESSAGE_OPTIONS,
    ),
    Endpoint(
        "POST",
        "/v1/publish/{class}/batch",
        "Publish a batch",
        "use",
        produce.store_batch,
        PublishParams,
        **_BATCH_OPTIONS,
    ),
    Endpoint(
        "POST",
        "/v1/register/{type}",
        "Register a changed object",
        "use",
        produce.register_object,
        RegisterParams,
        **_MESSAGE_OPTIONS,
    ),
    Endpoint(
        "POST",
        "/v1/register/{type}/batch",
        "Register changed objects",
        "use",
        produce.register_objects,
        RegisterParams,
        **_BATCH_OPTIONS,
    ),
    Endpoint(
        "POST",
        "/v1/request/{class}",
        "Publish, and wait for the reply",
        "use",
        produce.send_request,
        RequestParams,
        bytes,
        DeliveredMessage,
        headers=REQUEST_HEADERS,
    ),
    Endpoint(
        "POST", "/v1/reply/{class}", "Reply to a message", "use", produce.send_reply, ReplyParams, **_MESSAGE_OPTIONS
    ),
    Endpoint(
        "POST",
        "/v1/queues/{queue}/get",
        "Lease messages",
        "use",
        consume.get_messages,
        consume.GetParams,
        reply=DeliveredMessages,
    ),
    Endpoint(
        "POST",
        "/v1/queues/{queue}/get/raw",
        "Lease one message, as a raw body",
        "use",
        consume.get_raw_message,
        consume.GetRawParams,
        reply=bytes,
        media_type=BINARY_MEDIA_TYPE,
    ),
    Endpoint(
        "POST",
        "/v1/transactions",
        "Put, publish and settle atomically",
        "use",
        transactions.commit_transaction,
        body=transactions.TransactionBody,
        reply=transactions.TransactionResult,
        headers=BATCH_HEADERS,
    ),
    Endpoint("POST", "/v1/ack", "Mark messages processed", "use", settlement.ack_messages, body=settlement.AckBody),
    Endpoint(
        "POST",
        "/v1/retry",
        "Release messages for redelivery",
        "use",
        settlement.retry_messages,
        body=settlement.RetryBody,
    ),
    Endpoint("POST", "/v1/fail", "Mark messages failed", "use", settlement.fail_messages, body=settlement.FailBody),
    Endpoint("POST", "/v1/extend", "Renew leases", "use", settlement.extend_leases, body=settlement.ExtendBody),
    Endpoint(
        "GET", _ID_PATH, "Look up a system's own id", "use", lookups.get_local_id, ExternalIdParams, reply=LocalId
    ),
    Endpoint("PUT", _ID_PATH, "Record a system's own id", "use", lookups.set_local_id, ExternalIdParams, LocalId),
    Endpoint("DELETE", _ID_PATH, "Delete a system's own id", "use", lookups.set_local_id, ExternalIdParams),
    Endpoint(
        "GET",
        "/v1/trace/{key}",
        "Trace by id or dedupe key",
        "any",
        lookups.trace_message,
        api.Trace,
        reply=list[TraceInfo],
        is_forwardable=True,
    ),
    Endpoint("GET", "/v1/token", "Describe the client's token", "any", lookups.get_own_token, reply=TokenInfo),
]

_ADMIN_ENDPOINTS: Final = [
    make_endpoint("GET", "/v1/status", "The node's health and problems", api.GetStatus),
    Endpoint(
        "GET",
        "/v1/nodes/self",
        "The node's manager, and the names that routes may use",
        "read",
        console.get_config_summary,
        reply=console.ConfigSummary,
    ),
    make_endpoint("GET", "/v1/ha", "The instances of a highly available node", GetHaStatus),
    make_endpoint("POST", "/v1/reload", "Apply the network file", api.Reload),
    make_endpoint("GET", "/v1/channels", "List channels", api.ListChannels),
    make_endpoint("GET", "/v1/channels/{pattern}", "Show channels, with their last transitions", api.ShowChannels),
    make_endpoint("POST", "/v1/channels/{pattern}/start", "Start channels", api.StartChannels),
    make_endpoint("POST", "/v1/channels/{pattern}/stop", "Stop channels", api.StopChannels),
    make_endpoint("POST", "/v1/channels/{pattern}/reset", "Clear back-offs and reported gaps", api.ResetChannels),
    make_endpoint("POST", "/v1/channels/{pattern}/ping", "Ping channels", api.PingChannels),
    make_endpoint("POST", "/v1/channels/{pattern}/replay", "Resend history", api.ReplayChannels),
    make_endpoint("GET", "/v1/queues", "List queues", api.ListQueues),
    Endpoint(
        "GET",
        "/v1/queues/{queue}/messages",
        "Browse a queue",
        "read",
        admin.list_messages,
        api.ListMessages,
        reply=admin.StoredMessages,
        is_forwardable=True,
    ),
    Endpoint(
        "GET",
        "/v1/messages/{id}",
        "Show each stored copy of a message",
        "read",
        admin.show_message,
        api.ShowMessage,
        reply=admin.StoredCopies,
        is_forwardable=True,
    ),
    Endpoint(
        "POST",
        "/v1/messages",
        "Retry, cancel, delete or move messages",
        "operate",
        admin.change_messages,
        body=admin.MessageChange,
        reply=Changed,
        is_forwardable=True,
    ),
    Endpoint("GET", "/v1/routes", "List routes", "read", admin.list_routes, reply=list[RouteRow]),
    Endpoint("PUT", _ROUTE_PATH, "Add a route", "operate", admin.add_route, RouteParams, reply=list[RouteRow]),
    Endpoint("DELETE", _ROUTE_PATH, "Remove a route", "operate", admin.remove_route, RouteParams, reply=list[RouteRow]),
    make_endpoint("GET", "/v1/audit", "List who changed what, newest first", ListAudit),
    make_endpoint("GET", "/v1/incidents", "List notices of damage, restores and gaps", ListIncidents),
    make_endpoint("DELETE", "/v1/incidents/{number}", "Clear an incident", ClearIncident),
    make_endpoint("GET", "/v1/connections", "List the connections to client_listen", ListConnections),
    make_endpoint("DELETE", "/v1/connections/{id}", "Close a connection", CloseConnections),
    make_endpoint("GET", "/v1/consumers", "List AMQP consumers", ListConsumers),
    make_endpoint("GET", "/v1/bridges", "List bridges", ListBridges),
    make_endpoint("POST", "/v1/bridges/{pattern}/start", "Start bridges", StartBridges),
    make_endpoint("POST", "/v1/bridges/{pattern}/stop", "Stop bridges", StopBridges),
    make_endpoint("GET", "/v1/tokens", "List tokens", ListTokens),
    make_endpoint("DELETE", "/v1/tokens/{name}", "Revoke a token", RevokeToken),
]


def build_endpoints() -> list[Endpoint]:
    """Return all endpoints. They hold the state of scrapes, so each server needs its own list."""
    serve_metrics = monitoring.ScrapeHandler().serve_metrics
    return [
        Endpoint("GET", "/healthz", "Check the node's health", None, monitoring.check_health, reply=monitoring.Health),
        Endpoint(
            "GET",
            "/readyz",
            "Check that this is the active instance",
            None,
            monitoring.check_readiness,
            reply=monitoring.Health,
        ),
        Endpoint(
            "GET", "/metrics", "Metrics for Prometheus", None, serve_metrics, reply=bytes, media_type="text/plain"
        ),
        Endpoint("GET", "/openapi.json", "This document", "any", _get_openapi_document, reply=dict[str, Any]),
        *console.build_file_endpoints(),
        *_MESSAGING_ENDPOINTS,
        *_ADMIN_ENDPOINTS,
        *message_fields.ENDPOINTS,
        *download.ENDPOINTS,
        *search.ENDPOINTS,
        *objects.ENDPOINTS,
        *fleet.ENDPOINTS,
    ]


async def _get_openapi_document(context: RequestContext, params: NoParams) -> dict[str, Any]:
    return openapi.build_document(build_endpoints(), FORWARDERS)
