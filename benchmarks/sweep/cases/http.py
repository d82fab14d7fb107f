"""Sweep cases for the HTTP API."""

import json
import os
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPMessage
from typing import Any
from urllib.parse import urlencode

import msgspec

from benchmarks.bodies import MIB
from benchmarks.cluster import format_address
from benchmarks.errors import BenchmarkError
from benchmarks.servers import TIMEOUT_SECONDS, find_free_port
from benchmarks.sweep.fixtures import build_local_network, build_retail_network, verify_complete, verify_stored
from benchmarks.sweep.profiles import MessageChecker, MessageProfile, MessageSpec, create_profile_cases
from benchmarks.sweep.trial import Case, Trial, expect_equal
from qmgr.api.tokens import CreateToken, Scope

PUTS_PER_CLIENT = 10
MAX_BATCH_SIZE = 500


class HttpNode:
    """Starts HQ with an HTTP listener and creates an operator token for it."""

    def __init__(self, trial: Trial, network: dict[str, Any]) -> None:
        self.address = network["nodes"]["HQ"]["http"] = format_address(find_free_port())
        self.client = trial.start_node(network).get_client("HQ")
        self.token = self.client.call(CreateToken("sweep", Scope.OPERATE)).token


class ApiConnection(HTTPConnection):
    """A persistent, authenticated HTTP connection to `node`."""

    def __init__(self, node: HttpNode) -> None:
        super().__init__(node.address, timeout=TIMEOUT_SECONDS)
        self._authorization = {"Authorization": f"Bearer {node.token}"}

    def send_request(self, request_line: str, body: bytes = b"", **headers: str) -> tuple[bytes, HTTPMessage]:
        """Send `request_line` ("METHOD path") and return the response body and headers.

        Raises on a status of 300 or more.
        """
        method, path = request_line.split()
        self.request(method, path, body, self._authorization | headers)
        response = self.getresponse()
        content = response.read()
        if response.status >= 300:
            raise BenchmarkError(f"{request_line} returned {response.status}: {content.decode()}")
        return content, response.headers

    def put(self, spec: MessageSpec) -> None:
        """Put one message, with its options as query parameters."""
        query = dict(spec.options)
        headers = {"Qmgr-Headers": json.dumps(query.pop("headers"))} if "headers" in query else {}
        self.send_request(f"POST /v1/queues/{spec.queue}/messages?{urlencode(query)}", spec.body, **headers)

    def ack(self, receipts: list[str]) -> None:
        """Ack the messages that `receipts` identify."""
        self.send_request("POST /v1/ack", msgspec.json.encode({"receipts": receipts}))


def measure_single_puts(trial: Trial, profile: MessageProfile) -> None:
    """Time puts, gets and acks of one message per request."""
    node, specs = HttpNode(trial, build_local_network()), profile.create_messages(trial.size)
    for _ in trial.iter_runs():
        checker = MessageChecker(profile, specs)
        with closing(ApiConnection(node)) as connection:
            with trial.time_step("put"):
                for spec in specs:
                    connection.put(spec)
            with trial.time_step("get/raw, ack"):
                for _spec in specs:
                    body, headers = connection.send_request("POST /v1/queues/ORDERS/get/raw")
                    fields = json.loads(headers["Qmgr-Message"])
                    checker.check_message(body, fields.get("headers", {}), fields.get("key"))
                    connection.ack([headers["Qmgr-Receipt"]])
        verify_complete(node.client, checker)


def measure_batches(trial: Trial, profile: MessageProfile) -> None:
    """Time puts, gets and acks of up to `MAX_BATCH_SIZE` messages per request."""
    node, batch_size = HttpNode(trial, build_local_network()), min(MAX_BATCH_SIZE, 2 * MIB // profile.size)
    for _ in trial.iter_runs():
        specs = profile.create_messages(trial.size)
        checker = MessageChecker(profile, specs)
        messages = [{"body_base64": b64encode(body).decode(), **options} for _, body, options in specs]
        batches = [
            msgspec.json.encode({"messages": messages[offset : offset + batch_size]})
            for offset in range(0, trial.size, batch_size)
        ]
        with closing(ApiConnection(node)) as connection:
            with trial.time_step("put"):
                for request_body in batches:
                    connection.send_request("POST /v1/queues/ORDERS/batch", request_body)
            with trial.time_step("get, ack"):
                get_request = f"POST /v1/queues/ORDERS/get?max_count={MAX_BATCH_SIZE}&base64=true"
                while received_messages := msgspec.json.decode(connection.send_request(get_request)[0])["messages"]:
                    for message in received_messages:
                        checker.check_message(
                            b64decode(message["body_base64"]), message.get("headers", {}), message.get("key")
                        )
                    connection.ack([message["receipt"] for message in received_messages])
        verify_complete(node.client, checker)


def measure_many_clients(trial: Trial) -> None:
    """Time puts from `trial.size` concurrent connections."""
    node, profile = HttpNode(trial, build_local_network()), MessageProfile(partition_count=trial.size)
    specs = profile.create_messages(trial.size * PUTS_PER_CLIENT)

    def put_partition(index: int) -> None:
        with closing(ApiConnection(node)) as connection:
            for spec in specs[index :: trial.size]:
                connection.put(spec)

    for _ in trial.iter_runs():
        with ThreadPoolExecutor(trial.size) as pool, trial.time_step(f"{PUTS_PER_CLIENT} puts"):
            list(pool.map(put_partition, range(trial.size)))
        verify_stored(node.client, profile, specs)


def measure_many_shops(trial: Trial) -> None:
    """Time the metrics and listing endpoints with `trial.size` shops."""
    with closing(ApiConnection(HttpNode(trial, build_retail_network(trial.size)))) as connection:
        for _ in trial.iter_runs():
            for path in "/metrics", "/v1/channels", "/v1/queues", "/v1/nodes", "/v1/routes":
                with trial.time_step(f"5 of {path}"):
                    pages = [connection.send_request(f"GET {path}")[0] for _ in range(5)]
                expect_equal(f"mention of the last shop in {path}", b"SHOP%d" % (trial.size - 1) in pages[-1], True)


def measure_download(trial: Trial) -> None:
    """Time the download of a stored body of `trial.size` MiB."""
    node, body = HttpNode(trial, build_local_network()), os.urandom(trial.size * MIB)
    message_id = node.client.put("ORDERS", body)
    with closing(ApiConnection(node)) as connection:
        for _ in trial.iter_runs():
            with trial.time_step("download"):
                content, _headers = connection.send_request(f"GET /v1/messages/{message_id}/body")
            expect_equal("equality of the downloaded body", content == body, True)


CASES = [
    *create_profile_cases(
        "http/singly", measure_single_puts, {"64B": 50, "64KiB": 40, "16MiB": 1, "headers": 50, "priorities": 50}
    ),
    *create_profile_cases(
        "http/batch", measure_batches, {"64B": 4000, "1KiB": 2500, "64KiB": 100, "keys": 2000, "dedupe-keys": 2000}
    ),
    Case("http/download", measure_download, 4, "MiB"),
    Case("http/many-clients", measure_many_clients, 15, "clients"),
    Case("http/many-shops", measure_many_shops, 50, "shops"),
]
