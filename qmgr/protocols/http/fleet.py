"""The fleet's endpoints, and the query parameter `on=NODE`, which forwards a request to a managed node."""

from dataclasses import replace
from typing import Any, Final

from qmgr.api.edits import ListPendingEdits
from qmgr.api.fleet import ListNodes, OnNode, PushFile, TraceFleet, decode_remote_reply
from qmgr.api.request import Request
from qmgr.config.names import normalize_nfc
from qmgr.protocols.http.endpoint import Forwarder, make_endpoint
from qmgr.protocols.http.request_context import RequestContext


async def _forward_to_node(context: RequestContext, node: str, request: Request[Any]) -> Any:
    return decode_remote_reply(request, await context.client.call(OnNode.from_request(normalize_nfc(node), request)))


NODE_FORWARDER: Final = Forwarder(
    "on", "Run it on this node. Only the managing node can reach another.", _forward_to_node
)

ENDPOINTS: Final = [
    replace(endpoint, is_forwardable=False)
    for endpoint in (
        make_endpoint("GET", "/v1/nodes", "List the fleet's nodes, worst first", ListNodes),
        make_endpoint("GET", "/v1/nodes/trace/{key}", "Trace on every node that holds a copy", TraceFleet),
        make_endpoint(
            "GET", "/v1/config/edits", "List the file's edits that are not applied or pushed", ListPendingEdits
        ),
        make_endpoint("POST", "/v1/config/push", "Send the network file to every node", PushFile),
    )
]
