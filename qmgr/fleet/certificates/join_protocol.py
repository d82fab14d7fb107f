"""The invitation code, and the exchange between `qmgr join` and the managing node's channel port.

1. The client sends `PREAMBLE`, which no TLS record or channel frame starts with.
2. The server sends a `Greeting` in plain text. The client accepts it only if it has the code's fingerprint.
3. Both run TLS. The client verifies that the certificate is the manager's, from the greeting's CA.
4. The client sends a `JoinRequest` with the code's secret, and the server sends a `JoinReply`.
"""

import base64
import hashlib
import re
import zlib
from typing import Annotated, Final, Self

import msgspec
import trio
from msgspec import Meta

from qmgr.config.loading import MAX_FILE_BYTES
from qmgr.errors import BadRequest
from qmgr.server.peers import JOIN_FIRST_BYTE
from qmgr_channels.envelope import Name

PREAMBLE: Final = JOIN_FIRST_BYTE + b"qmgr join 1\n"
SECRET_BYTES: Final = 16
FINGERPRINT_BYTES: Final = 16
MAX_GREETING_BYTES: Final = 1 << 16
MAX_REQUEST_BYTES: Final = 1 << 11
MAX_REPLY_BYTES: Final = 4 * MAX_FILE_BYTES
#: Seconds for a whole exchange, which may carry a large network file over a slow link.
EXCHANGE_TIMEOUT: Final = 300.0
_CODE_PREFIX: Final = "qmgr1"
_CODE_GROUP_LENGTH: Final = 8
_CHECKSUM_BYTES: Final = 4
_LENGTH_BYTES: Final = 4


class InvitationCode(msgspec.Struct, array_like=True, frozen=True):
    """What a machine needs to find the managing node, to authenticate it, and to enrol as `node`."""

    node: Name
    addresses: Annotated[list[Name], Meta(min_length=1)]
    #: Of the encoded `Greeting`.
    fingerprint: bytes
    secret: bytes

    def encode_text(self) -> str:
        """Return the code as groups of letters and digits, which need no quotes in a shell."""
        data = msgspec.msgpack.encode(self)
        text = base64.b32encode(data + zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)).decode().rstrip("=").lower()
        groups = [text[index : index + _CODE_GROUP_LENGTH] for index in range(0, len(text), _CODE_GROUP_LENGTH)]
        return "-".join([_CODE_PREFIX, *groups])

    @classmethod
    def decode_text(cls, text: str) -> Self:
        """Parse `text`, ignoring its case, white space and punctuation. Raises `BadRequest` if it is damaged."""
        characters = re.sub("[^a-z0-9]", "", text.lower())
        if not characters.startswith(_CODE_PREFIX):
            raise BadRequest(f"That is not a code of `qmgr node invite`, which starts with {_CODE_PREFIX}-.")
        characters = characters.removeprefix(_CODE_PREFIX)
        try:
            data = base64.b32decode(characters + "=" * (-len(characters) % 8), casefold=True, map01="l")
            payload, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
            if zlib.crc32(payload) == int.from_bytes(checksum):
                return msgspec.msgpack.decode(payload, type=cls)
        except (ValueError, msgspec.DecodeError):
            pass
        raise BadRequest("The code is incomplete or mistyped. Copy all of it again.")


class Greeting(msgspec.Struct, frozen=True):
    """Whom the client must trust: the node `manager`, with a certificate from `ca_pem` and later than `cutoff`.

    The only intermediate that it may have is `issuer_pem`, since the client has no list of the revoked issuers yet.
    """

    manager: Name
    ca_pem: bytes
    cutoff: int
    #: Empty if the manager has no issuer.
    issuer_pem: bytes


class JoinRequest(msgspec.Struct, frozen=True):
    """Asks for a certificate of `node` for `public_key`."""

    node: Name
    secret: bytes
    public_key: bytes


class JoinReply(msgspec.Struct, frozen=True):
    """The certificate chain, the revocation lists and the network file, or else why the request is refused."""

    error: str = ""
    chain: bytes = b""
    revocations: bytes = b""
    network_text: str = ""


def compute_fingerprint(greeting: bytes) -> bytes:
    """Return the fingerprint of the encoded `greeting`."""
    return hashlib.sha256(greeting).digest()[:FINGERPRINT_BYTES]


async def send_frame(stream: trio.abc.Stream, data: bytes) -> None:
    """Send `data` with its length."""
    await stream.send_all(len(data).to_bytes(_LENGTH_BYTES) + data)


async def receive_frame(stream: trio.abc.Stream, max_size: int) -> bytes:
    """Return the data of one `send_frame`. Raises `trio.BrokenResourceError` if it is cut off or exceeds `max_size`."""
    size = int.from_bytes(await receive_exactly(stream, _LENGTH_BYTES))
    if size > max_size:
        raise trio.BrokenResourceError("the other side does not use the protocol of `qmgr join`")
    return await receive_exactly(stream, size)


async def receive_exactly(stream: trio.abc.Stream, size: int) -> bytes:
    """Return the next `size` bytes. Raises `trio.BrokenResourceError` if the stream ends first."""
    data = bytearray()
    while len(data) < size:
        chunk = await stream.receive_some(size - len(data))
        if not chunk:
            raise trio.BrokenResourceError("the other side closed the connection")
        data += chunk
    return bytes(data)
