"""A shop behind a hop accepts only the commands and pushes that its manager has signed.

The scripted manager sends what a hop could deliver in the manager's name: other headers, and repeated messages.
"""

from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import trio
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from qmgr import config
from qmgr.api.operating import GetStatus, ListQueues
from qmgr.api.tokens import InstallToken, ListTokens, Scope
from qmgr.daemon import lifecycle
from qmgr.fleet import wire
from qmgr.fleet.authentication import ManagerAuthentication
from qmgr.tls import authority
from qmgr.tls.credentials import Credentials
from tests.certificates.fixtures import NETWORK_FILE, create_released_ca
from tests.fleet.test_managed_node import ScriptedManager
from tests.tls.loopback import write_trustme_files

pytestmark = pytest.mark.slow
TEXT = NETWORK_FILE.replace("[nodes.SHOP1]\n", '[nodes.SHOP1]\nvia = "REGION"\n')
NAMES = ("HQ", "REGION", "SHOP1", "SHOP2")
INSTALL_TOKEN = InstallToken("admin", Scope.READ, secret_hash="0" * 64)


def create_qmgr_files(ca_dir, create_ca=authority.create_ca):
    create_ca(ca_dir)
    for name in NAMES:
        authority.issue_certificate(ca_dir, name)


def create_released_files(ca_dir):
    create_qmgr_files(ca_dir, create_released_ca)


def create_company_files(ca_dir):
    """Write RSA keys, with certificates from an intermediate that have each node's name as a DNS name."""
    root = trustme.CA()
    intermediate = root.create_child_ca()
    ca_dir.mkdir()
    for name in NAMES:
        key_type = trustme.KeyType.RSA if name == "HQ" else trustme.KeyType.ECDSA
        write_trustme_files(ca_dir / name, intermediate.issue_cert(name.lower(), key_type=key_type), root)


def create_files_with_different_ca_files(ca_dir):
    """As `create_company_files`, but HQ's CA file also has the intermediate, at which its verified chain ends."""
    create_company_files(ca_dir)
    intermediate = x509.load_pem_x509_certificates((ca_dir / "HQ/node.crt").read_bytes())[1]
    with (ca_dir / "HQ/ca.crt").open("ab") as ca_file:
        ca_file.write(intermediate.public_bytes(Encoding.PEM))


class SigningManager(ScriptedManager):
    def __init__(self, runtime, managed_node):
        super().__init__(runtime, managed_node)
        self.network = runtime.broker.network
        self.ca_dir = self.network.path.parent / "tls"

    def sign_as(self, name, recipient=None, tls_dir=None):
        """Sign later messages with the key of `name`, and for `recipient` if that is given."""
        peers = SimpleNamespace(credentials=Credentials.load(tls_dir or self.ca_dir / name, name))
        authentication = ManagerAuthentication(SimpleNamespace(broker=self._runtime.broker, peers=peers))
        self.create_headers = lambda queue, node, body: authentication.create_headers(queue, recipient or node, body)

    def stop_signing(self):
        self.create_headers = lambda queue, node, body: {}

    async def create_command(self, request):
        now = (await self.run_command("", b"", 600)).at
        deadline = wire.ClockReading(now.run, now.monotonic + 600, now.wall + 600)
        number = self._runtime.broker.store.create_tag()
        return wire.Command(number, "test", type(request).__name__, msgspec.msgpack.encode(request), 600, deadline)

    async def fetch_error(self, request):
        self.send_message(wire.COMMANDS, await self.create_command(request))
        reply = await self.replies.receive()
        return reply.error and reply.error[1]

    async def push_text(self, number, text, is_expected):
        """Send a push, and return the first config report that satisfies `is_expected`."""
        self.send_message(wire.PUSHES, wire.Push(1, number, wire.Lineage(), text, "test"))
        while not is_expected(report := (await self.reports.receive()).file):
            pass
        return report


@asynccontextmanager
async def open_manager(network, create_files):
    network_config, stop_event = config.load_network(network(TEXT).path), trio.Event()
    create_files(network_config.path.parent / "tls")
    with trio.fail_after(120):
        async with trio.open_nursery() as nursery:
            shop = await nursery.start(lifecycle.serve_node, network_config, "SHOP1", stop_event)
            with mock.patch.object(lifecycle, "start_services", lambda runtime: trio.lowlevel.checkpoint()):
                hq = await nursery.start(lifecycle.serve_node, network_config, "HQ", stop_event)
                manager = SigningManager(hq, shop)
                await nursery.start(lifecycle.serve_node, network_config, "REGION", stop_event)
            yield manager
            stop_event.set()


async def test_command_needs_managers_signature_for_this_node_and_runs_once(network):
    async with open_manager(network, create_qmgr_files) as manager:
        assert "no signature" in await manager.fetch_error(ListQueues())
        manager.sign_as("REGION")
        assert "certificate of REGION" in await manager.fetch_error(INSTALL_TOKEN)
        manager.sign_as("HQ", recipient="SHOP2")
        assert "signature is invalid" in await manager.fetch_error(INSTALL_TOKEN)
        assert await manager.node_client.call(ListTokens()) == []

        manager.sign_as("HQ")
        assert (await manager.run_command("ListQueues", msgspec.msgpack.encode(ListQueues()), 600)).needs_deadline
        commands = [await manager.create_command(request) for request in (INSTALL_TOKEN, ListQueues(), ListTokens())]
        for index in 0, 1, 0, 1, 2:
            manager.send_message(wire.COMMANDS, commands[index])
        replies = [await manager.replies.receive() for _ in commands]
        assert [(reply.number, reply.error) for reply in replies] == [(command.number, None) for command in commands]
        assert [token.name for token in await manager.node_client.call(ListTokens())] == ["admin"]


@pytest.mark.parametrize("create_files", [create_released_files, create_company_files])
async def test_node_accepts_what_release_0_1_0_sends_until_first_signature(network, create_files):
    async with open_manager(network, create_files) as manager:
        text = manager.network.text
        assert (await manager.reports.receive()).is_awaiting_signature
        assert await manager.fetch_error(ListQueues()) is None
        assert "no signature" in await manager.fetch_error(INSTALL_TOKEN)
        await manager.push_text(1, text + "# one\n", lambda report: report.push == 1)
        proxy_text = text.replace("[nodes.SHOP2]\n", '[nodes.SHOP2]\nproxy = "http://proxy.invalid:3128"\n')
        assert (await manager.push_text(2, proxy_text, lambda report: report.signature_error)).push == 1

        manager.sign_as("HQ")
        assert not (await manager.push_text(2, proxy_text, lambda report: report.push == 2)).signature_error
        assert await manager.fetch_error(INSTALL_TOKEN) is None

        manager.stop_signing()
        assert "no signature" in await manager.fetch_error(ListQueues())
        assert (await manager.push_text(3, text, lambda report: report.signature_error)).push == 2
        assert "push signature" in [item.subject for item in (await manager.node_client.call(GetStatus())).problems]


async def test_node_verifies_chain_whose_intermediate_only_manager_trusts(network):
    async with open_manager(network, create_files_with_different_ca_files) as manager:
        manager.sign_as("HQ")
        assert await manager.fetch_error(INSTALL_TOKEN) is None


async def test_expired_certificate_signs_nothing(network, tmp_path):
    async with open_manager(network, create_qmgr_files) as manager:
        authority.issue_certificate(manager.ca_dir, "HQ", tmp_path / "expired", days=-0.5)
        manager.sign_as("HQ", tls_dir=tmp_path / "expired")
        assert "expired on" in await manager.fetch_error(INSTALL_TOKEN)
        report = await manager.push_text(1, manager.network.text, lambda report: report.signature_error)
        assert (report.seen, "expired on" in report.signature_error) == (wire.Lineage(), True)
