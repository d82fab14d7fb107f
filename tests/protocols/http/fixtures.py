"""A node with an HTTP server, clients of it, and helpers that check its responses."""

import socket
import ssl
from contextlib import ExitStack
from functools import cache
from itertools import count

import httpx

from qmgr.api.operating import ChangeMessages
from qmgr.api.tokens import CreateToken, Scope
from tests.harness.files import FAST_RETRIES

HTTP_NETWORK = f"""insecure = true
managed_by = "HQ"
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
http = "<http>"
max_message_size = "40MiB"
[nodes.HQ.queues.ORDERS]
[nodes.HQ.queues.SMALL]
max_depth = 1
[nodes.HQ.queues."a/b \\"<i x>\\\\ й"]
[nodes.HQ.queues.TO_ERP]
target = "erp"
[nodes.HQ.queues.TO_TILL]
target = "till@SHOP1"

[nodes.SHOP1]
address = "<SHOP1>"
[nodes.SHOP1.queues.PRICES]

[systems.erp]
node = "HQ"
[systems.web]
node = "HQ"
[systems.crm]
node = "HQ"
[systems.till]
node = "SHOP1"

[classes.order]
[classes.stock]

# Orders come from the site.
[[routes]]
class = "order"
source = "web"
destination = "erp"

[[routes]]
class = "order"
source = "web"
destination = "till"

[[routes]]
class = "stock"
source = "erp"
destination = "web"
"""
ESCAPED_QUEUE = 'a/b "<i x>\\ й'
PLAIN_QUEUES = "ORDERS", "SMALL", ESCAPED_QUEUE


@cache
def _get_empty_tls_context():
    """Return a context with no CA. By default, httpx loads every public CA for each client."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def create_http_client(url, token=None, verify=None):
    """Return an httpx client for `url` that sends `token`, if there is one."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(
        base_url=url, headers=headers, verify=verify or _get_empty_tls_context(), trust_env=False, timeout=60
    )


class HttpNode(ExitStack):
    """Starts HQ, and has a client for each scope and for each of HQ's systems."""

    def __init__(self, network):
        super().__init__()
        self.network = network
        (self.node,) = network.start("HQ")
        self.url = f"http://{network.get_address('http')}"
        self._token_numbers = count()
        self.anonymous = self.enter_context(create_http_client(self.url))
        self.operator, self.reader = self.create_client(Scope.OPERATE), self.create_client(Scope.READ)
        self.erp, self.web, self.crm = (self.create_client(Scope.SYSTEM, name) for name in ("erp", "web", "crm"))

    def create_token(self, scope, system=None, put=(*PLAIN_QUEUES, "PRICES@SHOP1"), get=PLAIN_QUEUES):
        name = f"{system or scope}{next(self._token_numbers)}"
        grants = (put, get) if system else ()
        return self.node.client.call(CreateToken(name, scope, system, *grants)).token

    def create_client(self, scope, system=None, **grants):
        return self.enter_context(create_http_client(self.url, self.create_token(scope, system, **grants)))

    def clear_queues(self):
        for queue in ("ORDERS", "SMALL", "erp", "web", "web.OUTBOX"):
            self.node.client.call(ChangeMessages("delete", queue))

    def open_connection(self, data=b""):
        host, port = self.network.get_address("http").split(":")
        connection = self.enter_context(socket.create_connection((host, int(port)), timeout=40))
        connection.sendall(data)
        return connection

    def build_request_head(self, request_line, *headers, client=None):
        """Return a request's line and headers, with the token of `client` or else of the operator."""
        authorization = (client or self.operator).headers["Authorization"]
        return "\r\n".join(
            [f"{request_line} HTTP/1.1", "Host: hq", f"Authorization: {authorization}", *headers, "", ""]
        ).encode()


def assert_success(response):
    """Assert that `response` is a success, and return its JSON body, or None if it is empty."""
    assert response.status_code in (200, 204), response.text
    return response.json() if response.content else None


def parse_problem(response):
    """Assert that `response` is a problem document, and return its status and code."""
    assert response.headers["Content-Type"] == "application/problem+json", response.text
    document = response.json()
    assert document["status"] == response.status_code and document["detail"] and document["title"]
    return response.status_code, document["code"]


def lease_messages(client, queue, **params):
    return assert_success(client.post(f"/v1/queues/{queue}/get", params={"wait": 30, "max_count": 100} | params))[
        "messages"
    ]


def settle_messages(client, verb, messages, **fields):
    return client.post(f"/v1/{verb}", json={"receipts": [message["receipt"] for message in messages], **fields})
