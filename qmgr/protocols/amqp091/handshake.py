"""The methods that open a connection: start, tune and open."""

from dataclasses import dataclass
from typing import Any, Final, cast

from pamqp.base import Frame as Method
from pamqp.commands import Connection

from qmgr.codecs.amqp091_tables import decode_table
from qmgr.codecs.values import DecodeError
from qmgr.errors import Unauthorized
from qmgr.protocols.amqp.gateway import Gateway
from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode
from qmgr.protocols.amqp091.frames import MAX_FRAME_SIZE, MIN_FRAME_SIZE
from qmgr.protocols.amqp091.heartbeats import HEARTBEAT_INTERVAL
from qmgr.protocols.amqp091.methods import encode_method, get_method_name
from qmgr.server.authentication import Identity
from qmgr.version import VERSION
from qmgr_channels.output_buffer import OutputBuffer

#: The highest channel number of one connection.
MAX_CHANNELS: Final = 2047
_CAPABILITIES: Final = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
)


@dataclass(slots=True)
class ClientSettings:
    """What a client has stated and negotiated in the handshake."""

    #: The client's library, and the name that the application gives the connection.
    product: str = ""
    connection_name: str = ""
    accepts_blocked: bool = False
    accepts_cancel: bool = False
    channel_max: int = MAX_CHANNELS
    frame_size: int = MAX_FRAME_SIZE
    heartbeat_interval: int = 0


class Handshake:
    """The state of a connection between its protocol header and connection.open."""

    identity: Identity

    def __init__(self, gateway: Gateway, output: OutputBuffer) -> None:
        self.settings = ClientSettings()
        self._gateway = gateway
        self._output = output
        self._expected_class: type[Method] = Connection.StartOk

    def send_start(self) -> None:
        """Answer the protocol header."""
        server_properties = {
            "product": "qmgr",
            "version": VERSION,
            "platform": "Python",
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        fields = {"server_properties": server_properties, "mechanisms": b"PLAIN AMQPLAIN", "locales": b"en_US"}
        self._output.write(encode_method(0, Connection.Start, version_major=0, version_minor=9, **fields))

    def handle_method(self, method: Method) -> bool:
        """Handle the client's next method, and return whether it was a valid connection.open.

        Raises `ProtocolError`, or `Unauthorized` if the credentials are wrong.
        """
        if type(method) is not self._expected_class:
            reason = f"Received {get_method_name(type(method))}; expected {get_method_name(self._expected_class)}."
            raise ProtocolError(ReplyCode.COMMAND_INVALID, reason)
        if isinstance(method, Connection.StartOk):
            self._authenticate(method)
            self._expected_class = Connection.TuneOk
        elif isinstance(method, Connection.TuneOk):
            self._apply_tuning(method)
            self._expected_class = Connection.Open
        elif isinstance(method, Connection.Open):
            self._check_virtual_host(method.virtual_host)
            return True
        return False

    def _authenticate(self, method: Connection.StartOk) -> None:
        self.identity = self._gateway.authenticate(*_parse_credentials(method.mechanism, cast(bytes, method.response)))
        properties, settings = method.client_properties, self.settings
        capabilities = _get_field(properties, "capabilities", {})
        settings.product = _get_field(properties, "product", "")
        settings.connection_name = _get_field(properties, "connection_name", "")
        settings.accepts_blocked = _get_field(capabilities, "connection.blocked", False)
        settings.accepts_cancel = _get_field(capabilities, "consumer_cancel_notify", False)
        limits = {"channel_max": MAX_CHANNELS, "frame_max": MAX_FRAME_SIZE, "heartbeat": HEARTBEAT_INTERVAL}
        self._output.write(encode_method(0, Connection.Tune, **limits))

    def _apply_tuning(self, method: Connection.TuneOk) -> None:
        settings = self.settings
        settings.channel_max = method.channel_max or MAX_CHANNELS
        settings.frame_size = method.frame_max or MAX_FRAME_SIZE
        settings.heartbeat_interval = method.heartbeat
        if settings.channel_max > MAX_CHANNELS:
            reason = f"channel_max={settings.channel_max:,} exceeds the limit of {MAX_CHANNELS:,}."
            raise ProtocolError(ReplyCode.NOT_ALLOWED, reason)
        if not MIN_FRAME_SIZE <= settings.frame_size <= MAX_FRAME_SIZE:
            reason = f"frame_max={settings.frame_size:,} is not between {MIN_FRAME_SIZE:,} and {MAX_FRAME_SIZE:,}."
            raise ProtocolError(ReplyCode.NOT_ALLOWED, reason)

    def _check_virtual_host(self, virtual_host: str) -> None:
        # Accepting any name would merge the queues of applications that expect to be isolated from each other.
        if virtual_host not in ("/", "", self._gateway.node_name):
            reason = f"A node has one virtual host, '/'. Connect to that instead of {virtual_host!r}."
            raise ProtocolError(ReplyCode.NOT_ALLOWED, reason)


def _get_field(table: dict[str, Any], name: str, default: Any) -> Any:
    """Return the field `name` of `table` if it has the type of `default`, or else `default`."""
    value = table.get(name)
    return value if type(value) is type(default) else default


def _parse_credentials(mechanism: str, response: bytes) -> tuple[str, bytes]:
    """Return the user name and the password in a SASL response. Raises `Unauthorized`."""
    if mechanism == "PLAIN":
        parts = response.split(b"\0")
        if len(parts) == 3:
            return parts[1].decode(errors="replace"), parts[2]
    elif mechanism == "AMQPLAIN":
        try:
            table, _ = decode_table(len(response).to_bytes(4) + response)
        except DecodeError:
            table = {}
        if "LOGIN" in table and "PASSWORD" in table:
            return _get_field(table, "LOGIN", ""), _get_field(table, "PASSWORD", "").encode()
    else:
        raise Unauthorized(f"The SASL mechanism {mechanism!r} is not supported. Use PLAIN or AMQPLAIN.")
    raise Unauthorized(f"The {mechanism} response is malformed: expected a user name and a password.")
