"""A network with systems and a client listener, and a client that sends raw frames to it."""

import os
import socket

import msgspec

import qmgr
from qmgr.api.connections import ListConnections
from qmgr.api.remote import PROTOCOL_HEADER, Authenticate
from qmgr.api.request import NO_REPLY, ReplyFrame
from qmgr_channels import framing

NETWORK = """insecure = true
routes = [
    { class = "order", source = "till", destination = "erp" },
    { class = "answer", source = "erp", destination = "till" },
    { class = "payslip", source = "hr", destination = "erp" },
]
classes = { order = {}, answer = {}, payslip = {} }
systems = { erp = { node = "HQ" }, till = { node = "HQ" }, hr = { node = "HQ" } }
[nodes.HQ]
client_listen = "<clients>"
queues = { ORDERS = {}, SECRET = {}, SHORTCUT = { target = "SECRET" } }
"""


def list_connections(node, login=None):
    """Return the connections of `node`, or only those with the token of `login`."""
    return [info for info in node.client.call(ListConnections()) if login is None or info.token == login.user]


def connect_remote(login, url=None, **options):
    return qmgr.connect(url or login.qmgr_url, token=login.password, **options)


def encode_request(number, request):
    return bytes(framing.encode_frame((number, type(request).__name__, request)))


def encode_handshake(token, client_id=None):
    return PROTOCOL_HEADER + encode_request(1, Authenticate(token, client_id or os.urandom(16)))


class RawClient:
    """A blocking socket to the listener of `login`, which reads only when the test asks for a reply."""

    def __init__(self, login, receive_buffer_size=None):
        self.socket = socket.socket()
        self.socket.settimeout(40)
        if receive_buffer_size:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_size)
        self.socket.connect((login.host, login.port))
        self._login = login
        self._reader = framing.FrameReader(1 << 30)
        self._replies = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.socket.close()

    def authenticate(self, client_id=None):
        self.socket.sendall(encode_handshake(self._login.password, client_id))
        assert self.read_reply().error is None
        return self

    def send_request(self, number, request):
        self.socket.sendall(encode_request(number, request))

    def read_reply(self):
        """Return the next reply that is no heartbeat, or None once the node has closed the connection."""
        while not self._replies:
            try:
                data = self.socket.recv(1 << 20)
            except ConnectionResetError:
                return None
            if not data:
                return None
            replies = [msgspec.msgpack.decode(frame, type=ReplyFrame) for frame in self._reader.feed(data)]
            self._replies += [reply for reply in replies if reply.number != NO_REPLY]
        return self._replies.pop(0)
