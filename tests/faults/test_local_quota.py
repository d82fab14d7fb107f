"""One user cannot exhaust the connections of the local socket."""

from contextlib import AsyncExitStack, suppress
from itertools import count

import trio

from qmgr import config
from qmgr.api import local_socket
from qmgr.api.messaging import Hello
from qmgr.daemon import lifecycle
from qmgr.platform import accounts
from qmgr_channels import framing


async def test_processes_of_one_user_leave_connections_for_another_user(network, nursery, monkeypatch):
    process_ids, user = count(1), "erp"
    monkeypatch.setattr("qmgr.protocols.local.service.MAX_CLIENTS", 96)
    monkeypatch.setattr(accounts, "get_peer_process", lambda getsockopt: accounts.PeerProcess(user, next(process_ids)))
    net = network("insecure = true\n[nodes.HQ]\n")
    await nursery.start(lifecycle.serve_node, config.load_network(net.path), "HQ", trio.Event())

    async with AsyncExitStack() as connections:

        async def is_connection_served():
            with local_socket.open_socket_address(net["HQ"].data) as path:
                stream = await connections.enter_async_context(await trio.open_unix_socket(path))
            with suppress(trio.BrokenResourceError):
                await stream.send_all(framing.encode_frame((1, "Hello", Hello())))
                return bool(await stream.receive_some())
            return False

        assert [await is_connection_served() for _ in range(96)].count(True) == 60
        user = "operator"
        assert await is_connection_served()
