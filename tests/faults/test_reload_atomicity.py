"""A rejected reload changes nothing, whichever component rejects it."""

import grp
import os
import socket

import pytest
import trio

from qmgr import config
from qmgr.config.units import split_address
from qmgr.daemon import lifecycle
from qmgr.daemon.services import start_services
from qmgr.errors import ConfigError, InUse, QmgrError
from qmgr.fleet.config_selector import ConfigSelector
from qmgr.fleet.config_state import ConfigVersion
from qmgr.server.runtime import open_runtime
from qmgr.tls import files
from tests.harness import reserve_port

GROUP = next(
    (group.gr_name for group in grp.getgrall() if os.geteuid() == 0 and group.gr_gid), grp.getgrgid(os.getgid()).gr_name
)


def format_config(**settings):
    settings = {"address": "<HQ>", "listen": "<first>", "http": "<second>"} | settings
    return "[nodes.HQ]\n" + "".join(f'{key} = "{value}"\n' for key, value in settings.items())


@pytest.fixture
async def node(network, nursery):
    net = network(format_config())
    net.issue_certificates()
    return net, await nursery.start(lifecycle.serve_node, config.load_network(net.path), "HQ", trio.Event())


async def probe_protocol(address):
    """Return the protocol of the listener at `address` ("http" or "channel"), or None if there is no listener."""
    try:
        stream = await trio.open_tcp_stream(*split_address(address))
    except OSError:
        return None
    async with stream:
        await stream.send_all(b"GET /healthz HTTP/1.1\r\nHost: hq\r\n\r\n")
        try:
            return "http" if (await stream.receive_some()).startswith(b"HTTP/1.1 200") else "channel"
        except trio.BrokenResourceError:
            return "channel"


async def capture_state(net, runtime):
    data_directory = runtime.broker.queues.config.data
    return (
        runtime.broker.network,
        runtime.peers.credentials,
        [(path.stat().st_mode, path.stat().st_gid) for path in (data_directory, data_directory / "qmgr.sock")],
        [await probe_protocol(net.get_address(name)) for name in ("first", "second", "third")],
    )


REJECTED_CONFIGS = {
    "listen port in use": ({"group": GROUP, "listen": "<occupied>", "http": "<third>"}, InUse),
    "http port in use": ({"group": GROUP, "listen": "<third>", "http": "<occupied>"}, InUse),
    "http has the port of listen": ({"group": GROUP, "listen": "<third>", "http": "<third>"}, QmgrError),
    "unknown group": ({"group": "no-such-group", "listen": "<third>"}, ConfigError),
    "unknown group after a swap": ({"group": "no-such-group", "listen": "<second>", "http": "<first>"}, ConfigError),
    "missing certificate": ({"group": GROUP, "listen": "<third>", "tls_dir": "missing"}, ConfigError),
}


@pytest.mark.parametrize("case", REJECTED_CONFIGS)
async def test_rejected_reload_changes_nothing(node, case):
    net, runtime = node
    settings, expected_error = REJECTED_CONFIGS[case]
    initial_state = await capture_state(net, runtime)
    assert initial_state[-1] == ["channel", "http", None]
    with socket.create_server(split_address(net.get_address("occupied"))):
        net.write(format_config(**settings))
        with pytest.raises(expected_error):
            runtime.reload_config()
    assert await capture_state(net, runtime) == initial_state


async def test_rejected_push_changes_nothing(node):
    net, runtime = node
    config_selector, initial_state = ConfigSelector(runtime, on_changed=lambda: None), await capture_state(net, runtime)
    net.write(format_config(group=GROUP, listen="<third>", http="<occupied>"))
    pushed_config = config_selector.parse_version(ConfigVersion(net.path.read_text(), "digest", "push 1 from HQ", 1))
    with socket.create_server(split_address(net.get_address("occupied"))), pytest.raises(InUse):
        config_selector.apply_config(pushed_config)
    assert await capture_state(net, runtime) == initial_state


async def test_reload_with_corrupt_key_keeps_old_certificate_and_group(node):
    net, runtime = node
    initial_state = await capture_state(net, runtime)
    (runtime.broker.queues.config.tls_dir / files.KEY).write_text("not a key")
    net.write(format_config(group=GROUP, http="<third>"))
    with pytest.raises(ConfigError):
        runtime.reload_config()
    assert await capture_state(net, runtime) == initial_state


async def test_reload_changes_host_and_keeps_port(node):
    net, runtime = node
    port = reserve_port()
    # No task runs between these reloads, so each old socket is still open when the next is bound.
    for host in "127.0.0.1", "0.0.0.0", "127.0.0.1", "0.0.0.0":
        net.write(format_config(listen=f"{host}:{port}"))
        runtime.reload_config()
    assert await probe_protocol(f"127.0.0.2:{port}") == "channel"
    net.write(format_config(listen=f"127.0.0.1:{port}"))
    runtime.reload_config()
    assert [await probe_protocol(f"{host}:{port}") for host in ("127.0.0.1", "127.0.0.2")] == ["channel", None]


async def test_reload_swaps_ports_of_two_listeners(node):
    net, runtime = node
    net.write(format_config(listen="<second>", http="<first>"))
    runtime.reload_config()
    assert (await capture_state(net, runtime))[-1] == ["http", "channel", None]


async def test_runtime_releases_its_ports_and_store_after_an_exception(network):
    net = network(format_config())
    net.issue_certificates()
    for _ in range(2):
        with pytest.RaisesGroup(ZeroDivisionError):
            async with open_runtime(config.load_network(net.path), "HQ") as runtime:
                await start_services(runtime)
                runtime.start()
                raise ZeroDivisionError
        assert [await probe_protocol(net.get_address(name)) for name in ("first", "second")] == [None, None]
