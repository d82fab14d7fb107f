"""A NATS cluster of three servers that sync every write, with one stream that has three replicas."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import uvloop
from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from benchmarks.errors import BenchmarkError
from benchmarks.servers import HOST, Server, find_free_port, is_listening, wait_until
from benchmarks.systems.driver import FailoverClient, ReplicaSet
from benchmarks.systems.nats import (
    NatsClient,
    build_consumer_request,
    build_mixed_message,
    connect_to_server,
    get_consumer_depth,
    read_version,
    request_api,
    start_nats_server,
)
from benchmarks.systems.nats_batches import SUBJECT, publish_fast_ingest
from benchmarks.workspaces import Workspace

_SERVER_NAMES = "N1", "N2", "N3"
#: Unconfirmed messages are sent again after this many seconds without a confirmation.
_RESEND_SECONDS = 0.1
_API_TIMEOUT_SECONDS = 2.0


@dataclass(frozen=True)
class NatsFailoverClient(FailoverClient):
    """Publishes through the server at `port`, and resends what is not confirmed. The stream drops the duplicates."""

    port: int

    def put_groups(self, groups: Iterator[list[bytes]]) -> None:
        uvloop.run(self._put_groups(groups))

    async def _put_groups(self, groups: Iterator[list[bytes]]) -> None:
        unconfirmed_bodies: dict[str, bytes] = {}
        confirmation_event = asyncio.Event()

        async def handle_reply(reply: Msg) -> None:
            if reply.data and "error" not in json.loads(reply.data):
                unconfirmed_bodies.pop(reply.subject, None)
                confirmation_event.set()

        async with await connect_to_server(self.port) as connection:
            inbox = connection.new_inbox()
            await connection.subscribe(f"{inbox}.>", cb=handle_reply)
            for group_index, bodies in enumerate(groups):
                unconfirmed_bodies |= {f"{inbox}.{group_index}.{index}": body for index, body in enumerate(bodies)}
                while unconfirmed_bodies:
                    for reply_subject, body in list(unconfirmed_bodies.items()):
                        subject, _, headers = build_mixed_message(body)
                        await connection.publish(subject, body, reply=reply_subject, headers=headers)
                    with suppress(TimeoutError):
                        while unconfirmed_bodies:
                            confirmation_event.clear()
                            await asyncio.wait_for(confirmation_event.wait(), _RESEND_SECONDS)


class NatsCluster(ReplicaSet):
    """Three NATS servers with `sync_interval: always`. Clients connect to the stream's leader."""

    client: NatsClient

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.version = read_version()
        self._ports = [find_free_port() for _ in _SERVER_NAMES]
        self._route_ports = [find_free_port() for _ in _SERVER_NAMES]
        self.servers = [self.start_server(index) for index in range(len(_SERVER_NAMES))]

    def prepare(self, size: int, port: int, *, mixed: bool = False) -> None:
        self._call_api("STREAM.DELETE.IN", ignore_error=True)
        stream_config = {
            "name": "IN",
            "subjects": [SUBJECT, f"{SUBJECT}.*"],
            "storage": "file",
            "num_replicas": len(_SERVER_NAMES),
            "allow_msg_ttl": True,
            "allow_batched": True,
        }
        self._call_api("STREAM.CREATE.IN", stream_config)
        self._call_api("CONSUMER.CREATE.IN.reader", build_consumer_request(is_large=False))
        leader_port = self._ports[self.find_leader()]
        # A cluster syncs its Raft log in batches anyway, so atomic batches would only be slower.
        self.client = NatsClient(leader_port, leader_port, publish_fast_ingest, ack_each=False, mixed=mixed)

    def get_depth(self) -> int:
        return get_consumer_depth(self._call_api("CONSUMER.INFO.IN.reader"))

    def start_server(self, index: int) -> Server:
        cluster = {
            "name": "bench",
            "listen": f"{HOST}:{self._route_ports[index]}",
            "routes": [f"nats-route://{HOST}:{port}" for port in self._route_ports],
        }
        return start_nats_server(
            self._workspace, _SERVER_NAMES[index], self._ports[index], {"sync_interval": "always"}, {"cluster": cluster}
        )

    def find_leader(self) -> int:
        return _SERVER_NAMES.index(self._call_api("STREAM.INFO.IN")["cluster"]["leader"])

    def wait_until_replicated(self) -> None:
        def are_replicas_current() -> bool:
            replicas = self._call_api("STREAM.INFO.IN")["cluster"].get("replicas", [])
            return sum(replica["current"] for replica in replicas) == len(_SERVER_NAMES) - 1

        wait_until(are_replicas_current, "the stream's replicas to be current", interval=0.1)

    def get_failover_client(self, failed_index: int) -> NatsFailoverClient:
        return NatsFailoverClient(self._ports[failed_index - 1])

    def _call_api(self, operation: str, body: object = None, *, ignore_error: bool = False) -> dict[str, Any]:
        """Return the response to an idempotent request, which is repeated while the cluster has no leader."""
        responses: list[dict[str, Any]] = []

        async def try_request() -> bool:
            port = next(filter(is_listening, self._ports))
            connection = await connect_to_server(port)
            try:
                with suppress(NoRespondersError, TimeoutError):
                    responses.append(await request_api(connection, f"$JS.API.{operation}", body, _API_TIMEOUT_SECONDS))
                    error = responses[-1].get("error")
                    return not error or (ignore_error and error["code"] == 404)
                return False
            finally:
                await connection.close()

        try:
            wait_until(lambda: uvloop.run(try_request()), operation, interval=0.1)
        except BenchmarkError as error:
            raise BenchmarkError(f"NATS: {error} The last response was {responses[-1:]}.") from None
        return responses[-1]
