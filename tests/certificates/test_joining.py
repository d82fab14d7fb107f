"""`qmgr node invite` and `qmgr join`, with real daemons."""

import shutil
import time
from contextlib import suppress

import pytest
import trio
from msgspec.structs import replace

from qmgr.api.certificates import ListCertificates, RevokeNode
from qmgr.errors import BadRequest, ConfigError, Forbidden, Unreachable
from qmgr.fleet.certificates import join_protocol
from qmgr.fleet.certificates.join_protocol import InvitationCode
from qmgr.fleet.certificates.joining import join_network
from qmgr.server.dialing import open_stream
from qmgr.tls import files
from qmgr.tls.credentials import Credentials
from qmgr.tls.issuer import load_issuer
from qmgr.tls.stream import TlsStream
from tests.certificates.fixtures import RenewingFleet, assert_messages_flow, wait_for_problem, wait_for_renewals
from tests.harness import wait_until
from tests.harness.proxies import run_tinyproxy
from tests.harness.terminal import bind_cli, run_cli

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet(module_network):
    """HQ and REGION, without the CA's key."""
    shared_fleet = RenewingFleet(module_network)
    (shared_fleet.ca_dir / files.CA_KEY).unlink()
    shared_fleet.start("HQ", "REGION")
    return shared_fleet


def create_code(fleet, name="SHOP1", **options):
    return InvitationCode.decode_text(fleet.create_code(name, **options))


def list_files(machine):
    return sorted(str(path.relative_to(machine.directory)) for path in machine.directory.rglob("*") if path.is_file())


def test_replacement_joins_through_hop_and_old_machine_is_refused(fleet):
    (old_shop,) = fleet.start("SHOP2")
    code = bind_cli(fleet.hq)("node", "invite", "SHOP2").out
    assert InvitationCode.decode_text(code).addresses == [fleet.network.get_address("REGION")]
    machine = fleet.create_machine()
    assert "Joined as SHOP2" in run_cli("-c", machine.path, "join", code[:30], f"{code[30:50]}\n {code[50:]}").out
    assert list_files(machine) == ["qmgr.toml", "tls/SHOP2/ca.crt", "tls/SHOP2/node.crt", "tls/SHOP2/node.key"]
    wait_until(lambda: "revoked" in old_shop.get_channel("SHOP2.TO.REGION").reason)
    assert_messages_flow(fleet.hq, machine["SHOP2"].start())
    old_shop.kill()
    machine["SHOP2"].kill()


def test_added_node_joins_with_no_key_made_at_the_manager(create_fleet):
    fleet = create_fleet()
    (hq,) = fleet.start("HQ")
    result = bind_cli(hq)("node", "add", "SHOP3", "--like", "SHOP1", "--invite", "--json").json
    assert (result["folder"], result["certified"]) == (None, False)
    machine = fleet.create_machine()
    run_cli("-c", machine.path, "join", result["invitation"]["code"])
    assert_messages_flow(hq, machine["SHOP3"].start())


def test_used_expired_replaced_revoked_and_wrong_codes_are_refused(fleet):
    def assert_refused(code, reason):
        machine, serials = fleet.create_machine(), fleet.list_signed_serials(code.node)
        with pytest.raises(Forbidden, match=reason):
            join_network(code, machine.path)
        assert (list_files(machine), fleet.list_signed_serials(code.node)) == ([], serials)

    replaced_code, code = create_code(fleet), create_code(fleet)
    assert_refused(replaced_code, "replaced")
    assert_refused(replace(code, secret=bytes(16)), "wrong")
    fleet.create_code("REGION")
    for other_name in "REGION", "HQ", "UNKNOWN":
        assert_refused(replace(code, node=other_name), "wrong")
    join_network(code, fleet.create_machine().path)
    assert_refused(code, "already been used")
    code, created_at = create_code(fleet, lifetime=0.01), time.time()
    wait_until(lambda: time.time() > created_at + 0.01)
    assert_refused(code, "expired")
    code = create_code(fleet)
    bind_cli(fleet.hq)("tls", "revoke", "SHOP1")
    assert_refused(code, "revoked")


def test_code_is_not_sent_to_another_manager(fleet, create_fleet):
    other_fleet = create_fleet()
    other_fleet.start("HQ")
    code, machine = create_code(fleet), fleet.create_machine()
    other_address = other_fleet.network.get_address("HQ")
    with pytest.raises(Unreachable, match="is not the managing node that made the code"):
        join_network(replace(code, addresses=[other_address]), machine.path)
    assert not other_fleet.hq.read_log_events("join refused")
    assert join_network(replace(code, addresses=[other_address, *code.addresses]), machine.path).is_file_new


def test_code_is_not_sent_to_server_with_certificate_from_previous_issuer(create_fleet, tmp_path):
    fleet = create_fleet()
    hq_directory, server_directory = fleet.ca_dir / "HQ", tmp_path / "server"
    previous_issuer = load_issuer(hq_directory, Credentials.load(hq_directory, "HQ"))
    key_pair = previous_issuer.sign_node_certificate("HQ", [], days=1)
    shutil.copytree(hq_directory, server_directory)
    (server_directory / files.KEY).write_bytes(key_pair.key_pem)
    (server_directory / files.CERTIFICATE).write_bytes(key_pair.certificate_pem + previous_issuer.certificate_pem)
    server_context = Credentials.load(server_directory, "HQ").get_listener_context()
    bind_cli(fleet.hq)("tls", "issuer")
    bind_cli(fleet.hq)("tls", "issuer", "--revoke-previous")
    fleet.start("HQ")
    code, machine, received_requests = create_code(fleet), fleet.create_machine(), []

    async def serve_join(listener):
        async with await listener.accept() as stream, await open_stream(code.addresses[0]) as hq_stream:
            await hq_stream.send_all(await join_protocol.receive_exactly(stream, len(join_protocol.PREAMBLE)))
            greeting = await join_protocol.receive_frame(hq_stream, join_protocol.MAX_GREETING_BYTES)
            await join_protocol.send_frame(stream, greeting)
            tls_stream = TlsStream(stream, server_context)
            with suppress(trio.BrokenResourceError):
                await tls_stream.handshake()
                received_requests.append(await join_protocol.receive_frame(tls_stream, join_protocol.MAX_REQUEST_BYTES))

    async def join_mock_server():
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        redirected_code = replace(code, addresses=[f"127.0.0.1:{listener.socket.getsockname()[1]}"])
        async with listener, trio.open_nursery() as nursery:
            nursery.start_soon(serve_join, listener)
            with pytest.raises(Unreachable, match="not a valid one of HQ"):
                await trio.to_thread.run_sync(join_network, redirected_code, machine.path)

    trio.run(join_mock_server)
    assert received_requests == []


def test_node_joins_manager_whose_certificate_is_from_its_issuer(create_fleet):
    fleet = create_fleet()
    (hq,) = fleet.start("HQ")
    code = create_code(fleet)
    fleet.request_renewal("HQ", "hq.example.com")
    wait_for_renewals(hq)
    assert join_network(code, fleet.create_machine().path).is_file_new


def test_manager_does_not_revoke_itself(fleet):
    with pytest.raises(BadRequest, match="cannot revoke itself"):
        fleet.hq.client.call(RevokeNode("HQ"))
    assert "HQ" not in fleet.hq.client.call(ListCertificates()).cutoffs


def test_interrupted_join_is_repeated_with_same_code(fleet):
    code, machine = create_code(fleet), fleet.create_machine()
    (machine.directory / "tls").touch()
    with pytest.raises(ConfigError, match="Cannot write"):
        join_network(code, machine.path)
    serials = fleet.list_signed_serials("SHOP1")
    (machine.directory / "tls").unlink()
    assert join_network(code, machine.path).is_file_new
    assert fleet.list_signed_serials("SHOP1") == serials


def test_join_dials_through_proxy_and_reads_standard_input(fleet, tmp_path):
    machine, credentials_path = fleet.create_machine(), tmp_path / "credentials"
    credentials_path.write_text("shop:secret\n")
    code = fleet.create_code("SHOP1")
    with run_tinyproxy(tmp_path, "BasicAuth shop secret") as url:
        arguments = "-c", machine.path, "join", "--proxy", url
        assert "407" in run_cli(*arguments, code, status=1).err
        run_cli(*arguments, "--proxy-credentials", credentials_path, input=code.replace("-", "\n").encode())
    assert machine.path.read_text() == fleet.network.path.read_text()


def test_running_node_with_expired_certificate_joins_and_keeps_its_messages(create_fleet):
    fleet = create_fleet()
    fleet.issue_certificate("SHOP1", days=-0.5)
    (shop,) = fleet.start("SHOP1")
    (hq,) = fleet.start("HQ")
    shop.client.put("ORDERS@HQ", b"waited")
    wait_for_problem(shop, "certificate renewal", "qmgr node invite SHOP1")
    other_code = fleet.create_code("SHOP2")
    assert "this machine runs SHOP1" in run_cli("-c", shop.network.path, "join", other_code, status=1).err
    assert fleet.list_signed_serials("SHOP2") == []
    assert "has loaded it" in run_cli("-c", shop.network.path, "join", fleet.create_code("SHOP1")).out
    assert [message.body for message in hq.consume_messages("ORDERS", 1)] == [b"waited"]


def test_restored_manager_learns_its_revocations_again(create_fleet):
    fleet = create_fleet()
    hq, region = fleet.start("HQ", "REGION")
    code = create_code(fleet)
    bind_cli(hq)("backup", hq.network.directory / "HQ.backup")
    join_network(code, fleet.create_machine().path)
    # A daemon writes its log on another thread, so a kill can lose the last events.
    wait_until(lambda: region.read_log_events("certificates revoked") and hq.read_log_events("certificates revoked"))
    hq.kill()
    shutil.rmtree(hq.data)
    bind_cli(hq)("restore", hq.network.directory / "HQ.backup")
    hq.start()
    wait_until(lambda: len(hq.read_log_events("certificates revoked")) == 2)
    with pytest.raises(Forbidden, match="used or revoked"):
        join_network(code, fleet.create_machine().path)
    old_shop = fleet["SHOP1"].start()
    old_shop.client.put("ORDERS@HQ", b"order")
    wait_until(lambda: "revoked" in old_shop.get_channel("SHOP1.TO.HQ").reason)


def test_removed_node_stays_revoked_when_its_name_is_added_again(create_fleet):
    fleet = create_fleet()
    (fleet.ca_dir / files.CA_KEY).unlink()
    (hq,) = fleet.start("HQ")
    machine = fleet.create_machine()
    join_network(create_code(fleet), machine.path)
    assert bind_cli(hq)("node", "remove", "SHOP1", "--yes", "--json").json["revoked"]
    fleet.network.write(fleet.text)
    hq.reload()
    shop = machine["SHOP1"].start()
    shop.client.put("ORDERS@HQ", b"order")
    wait_until(lambda: "revoked" in shop.get_channel("SHOP1.TO.HQ").reason)
