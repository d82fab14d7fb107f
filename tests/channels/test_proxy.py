"""Channels that dial through an HTTP proxy: tinyproxy, and mocks for the responses that it never sends."""

import base64
from pathlib import Path

import pytest
import trio

from qmgr import config
from qmgr.api.operating import PingChannels
from qmgr.config import edit
from qmgr.config.model import Secret
from qmgr.config.proxy import Proxy
from qmgr.errors import ConfigError
from qmgr.routing import Topology
from qmgr.server.dialing import DialError, open_stream
from tests.fleet.fixtures import FAST_ROLLBACK_FILE, NETWORK_FILE, FleetCluster, read_push_states
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES
from tests.harness.proxies import run_tinyproxy

PASSWORD = "s3cret-Pw"
TOKEN = base64.b64encode(f"shop:{PASSWORD}".encode())
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


def parse_shop(settings):
    text = f'[nodes.HQ]\naddress = "hq:1414"\n[nodes.TILL]\naddress = "till:1414"\n[nodes.SHOP1]\n{settings}'
    return config.parse_network(text, Path("/etc/qmgr/qmgr.toml"))


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("http://proxy.shop:3128", "http://proxy.shop:3128"),
        (" HTTP://proxy.shop/ ", "http://proxy.shop:80"),
        ("http://[::1]:3128/", "http://[::1]:3128"),
        ("none", None),
    ],
)
def test_url_is_normalized(url, expected_url):
    assert parse_shop(f'proxy = "{url}"').nodes["SHOP1"].proxy == expected_url


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        (f'proxy = "http://shop:{PASSWORD}@proxy:3128"', "set proxy_credentials"),
        (f'proxy = "http://shop:{PASSWORD}"', "Expected the URL"),
        (f"proxy = http://shop:{PASSWORD}@proxy:3128", "not valid TOML"),
        (f'proxy_credentials = "shop:{PASSWORD}"', "sent to every node"),
        ('proxy = "https://proxy:3128"', "must start with http://"),
        ('proxy = "socks5://proxy:1080"', "Expected the URL"),
        ('proxy = "proxy:3128"', "Expected the URL"),
        ('proxy = "http://proxy:3128/proxy.pac"', "Expected the URL"),
        ("proxy = 3128", "Expected the URL"),
        ('no_proxy = ["TIL"]', "nodes.SHOP1.no_proxy"),
    ],
)
def test_invalid_setting_is_rejected_without_repeating_a_password(settings, expected_text):
    with pytest.raises(ConfigError, match=expected_text) as error:
        parse_shop(settings)
    assert PASSWORD not in str(error.value)


def test_node_added_like_another_gets_its_proxy_settings(tmp_path):
    settings = 'proxy = "http://proxy:3128"\nproxy_credentials = { file = "secret" }\nno_proxy = ["TILL"]'
    (path := tmp_path / "qmgr.toml").write_text(parse_shop(settings).text)
    node = edit.add_node(path, "SHOP2", like="SHOP1").nodes["SHOP2"]
    assert (node.proxy, node.proxy_credentials, node.no_proxy) == ("http://proxy:3128", Secret("secret"), ("TILL",))


def test_no_proxy_exempts_a_peer():
    channels = Topology(parse_shop('proxy = "http://proxy:3128"\nno_proxy = ["TILL"]'), "SHOP1").channels
    assert channels["SHOP1.TO.HQ"].proxy.url == channels["HQ.TO.SHOP1"].proxy.url == "http://proxy:3128"
    assert channels["SHOP1.TO.TILL"].proxy is None


async def start_mock_proxy(nursery, *chunks):
    """Start a proxy that replies with `chunks`, and then echoes once. Returns its URL and the requests it receives."""
    requests = []

    async def serve(stream):
        requests.append(await stream.receive_some())
        try:
            for chunk in chunks:
                await stream.send_all(chunk)
            if chunks:
                await stream.send_all(await stream.receive_some())
        except trio.BrokenResourceError:
            pass

    (listener,) = await nursery.start(
        lambda task_status: trio.serve_tcp(serve, 0, host="127.0.0.1", task_status=task_status)
    )
    return f"http://127.0.0.1:{listener.socket.getsockname()[1]}", requests


@pytest.mark.parametrize(
    ("address", "expected_target"),
    [("hq.test:1414", b"hq.test:1414"), ("[::1]:1414", b"[::1]:1414"), ("bücher.test:1", b"xn--bcher-kva.test:1")],
)
async def test_proxy_gets_the_unresolved_name_and_the_credentials(nursery, monkeypatch, address, expected_target):
    monkeypatch.setenv("PROXY_SECRET", f"shop:{PASSWORD}")
    url, requests = await start_mock_proxy(nursery, b"HTTP/1.1 100 Continue\r\n\r\n", ESTABLISHED[:9], ESTABLISHED[9:])
    async with await open_stream(address, Proxy(url, Secret(env="PROXY_SECRET"))) as stream:
        await stream.send_all(b"1")
        assert await stream.receive_some() == b"1"
    expected_request = b"CONNECT %s HTTP/1.1\r\nHost: %s\r\nProxy-Authorization: Basic %s\r\n\r\n"
    assert requests == [expected_request % (expected_target, expected_target, TOKEN)]


@pytest.mark.parametrize(
    ("chunks", "expected_text"),
    [
        ([], "closed the connection before it replied"),
        ([b"HTTP/1.1 407 " + TOKEN + b"\r\n\r\n"], "replied 407 Proxy Authentication Required .* Check proxy_cred"),
        ([b"HTTP/1.1 403 No\r\nContent-Length: 999\r\n\r\n"], "replied 403 Forbidden .* port 1414"),
        ([b"HTTP/1.0 599 No\r\n\r\n"], "replied 599 to CONNECT hq.test:1414"),
        ([b"\x05\xff" + TOKEN + b"\r\n\r\n"], "not HTTP"),
        ([b"SSH-2.0-OpenSSH\r\n"], "not HTTP"),
        ([b"HTTP/1.1 100 Continue\r\n\r\n" * 5000], "more than 32,768 bytes"),
        ([b"HTTP/1.1 200 OK\r\nX: " + b"x" * 100_000], "more than 32,768 bytes"),
        ([b"HTTP/1.1 200 OK\r\n\r\n<html>Sign in</html>"], "did not open a tunnel"),
    ],
)
async def test_bad_response_is_an_error_that_names_the_proxy(nursery, monkeypatch, chunks, expected_text):
    monkeypatch.setenv("PROXY_SECRET", f"shop:{PASSWORD}")
    url, _ = await start_mock_proxy(nursery, *chunks)
    with trio.fail_after(30), pytest.raises(DialError, match=f"^the proxy {url} .*{expected_text}") as error:
        await open_stream("hq.test:1414", Proxy(url, Secret(env="PROXY_SECRET")))
    assert TOKEN.decode() not in str(error.value)


@pytest.mark.parametrize(("content", "expected_text"), [(None, "cannot be read"), (PASSWORD, "user:password")])
async def test_unusable_credentials_are_an_error(nursery, tmp_path, content, expected_text):
    url, requests = await start_mock_proxy(nursery, ESTABLISHED)
    if content:
        (tmp_path / "secret").write_text(content)
    with pytest.raises(DialError, match=f"^the proxy {url} .*{expected_text}") as error:
        await open_stream("hq.test:1414", Proxy(url, Secret(file="secret"), tmp_path))
    assert PASSWORD not in str(error.value)
    assert requests == []


def wait_for_reason(node, expected_text):
    wait_until(lambda: expected_text in node.get_channel("SHOP1.TO.HQ").reason, lambda: node.get_channel("SHOP1.TO.HQ"))


@pytest.mark.slow
def test_tls_channels_run_through_tinyproxy_and_report_each_failure(network, tmp_path):
    net = network(f"""{FAST_RETRIES}heartbeat = "1s"
[nodes.HQ]
address = "<HQ>"
[nodes.HQ.queues.ORDERS]
[nodes.SHOP1]
proxy = "http://<NOBODY>"
[nodes.SHOP1.queues.PRICES]
""")
    net.issue_certificates()
    (shop,) = net.start("SHOP1")
    order_id = shop.client.put("ORDERS@HQ", bytes(300_000))
    wait_for_reason(shop, f"the proxy http://{net.get_address('NOBODY')} refused the connection")

    with run_tinyproxy(tmp_path, f"BasicAuth shop {PASSWORD}") as url:
        net.write(net.text.replace("http://<NOBODY>", url))
        shop.reload()
        wait_for_reason(shop, f"the proxy {url} replied 407")
        (net.directory / "proxy.secret").write_text(f"shop:{PASSWORD}-old\n")
        net.write(net.text.replace("proxy =", 'proxy_credentials = { file = "proxy.secret" }\nproxy ='))
        shop.reload()
        wait_for_reason(shop, "Check proxy_credentials")
        (net.directory / "proxy.secret").write_text(f"shop:{PASSWORD}\n")
        wait_for_reason(shop, f"the proxy {url} replied 500")

        (hq,) = net.start("HQ")
        price_id = hq.client.put("PRICES@SHOP1", b"1")
        assert hq.consume_messages("ORDERS", 1)[0].id == order_id
        assert shop.consume_messages("PRICES", 1)[0].id == price_id

    wait_for_reason(shop, f"the proxy {url} refused the connection")
    visible_text = shop.log_path.read_text() + "".join(
        shop.run_cli(*arguments, "--json", status=None).stdout for arguments in (["status"], ["channel", "list"])
    )
    assert url in visible_text
    assert PASSWORD not in visible_text
    assert TOKEN.decode() not in visible_text


@pytest.mark.slow
async def test_timeout_names_the_proxy(network, nursery):
    url, _ = await start_mock_proxy(nursery, b"")
    net = network(f"""insecure = true
[defaults.channel]
heartbeat = "1s"
[nodes.HQ]
address = "hq.test:1414"
[nodes.SHOP1]
proxy = "{url}"
""")
    (shop,) = net.start("SHOP1")
    (result,) = await trio.to_thread.run_sync(shop.client.call, PingChannels("SHOP1.TO.HQ"))
    assert result.error.startswith(f"hq.test:1414 through the proxy {url}: no reply ")


@pytest.mark.slow
def test_pushed_proxy_is_on_trial_and_is_rolled_back_if_it_disconnects(network, tmp_path):
    def add_proxy(text, url):
        return text.replace("[nodes.SHOP1.queues", f'[nodes.SHOP1]\nproxy = "{url}"\n[nodes.SHOP1.queues')

    fleet = FleetCluster(network, "SHOP1")
    with run_tinyproxy(tmp_path) as url:
        proven_digest = fleet.push_config(add_proxy(NETWORK_FILE, url)).digest
        fleet.wait_for_config_state("SHOP1", "current")
        assert read_push_states(fleet["SHOP1"]) == ["trial", "current"]

        fleet.push_config(add_proxy(FAST_ROLLBACK_FILE, "http://<NOBODY>"))
        row = fleet.wait_for_row("SHOP1", lambda row: "disconnected SHOP1 from HQ" in row.config_reason)
        assert (row.config_state, row.config_digest) == ("rolled_back", proven_digest)
