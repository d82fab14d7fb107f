"""The identity that a verified certificate asserts."""

import ipaddress
import ssl
import time
import unicodedata
from dataclasses import dataclass, field
from typing import Final, Self
from urllib.parse import quote, unquote

from qmgr.tls.serials import get_enrolment_time

NODE_URI_PREFIX: Final = "urn:qmgr:node:"
CA_NAME_PREFIX: Final = "qmgr CA "
#: A new certificate must work at once on a machine whose clock is behind, or set in the wrong time zone.
BACKDATE_SECONDS: Final = 86400


def format_node_uri(node: str) -> str:
    """Return the subject alternative name for `node`. Unlike a host name, it allows any script and any length."""
    return NODE_URI_PREFIX + quote(node, safe="")


def parse_node_uri(uri: str) -> str | None:
    """Return the node's name in `uri`, or None if it is not a node URI."""
    return unquote(uri.removeprefix(NODE_URI_PREFIX)) if uri.startswith(NODE_URI_PREFIX) else None


def normalize_host(host: str) -> str:
    """Return the host name or IP address `host` as a certificate has it. Raises `UnicodeError` if it is neither."""
    try:
        return str(ipaddress.ip_address(host.partition("%")[0]))
    except ValueError:
        return host.rstrip(".").encode("idna").decode().lower()


def format_utc_time(unix_time: float) -> str:
    """Format `unix_time` in UTC, to the minute."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(unix_time))


@dataclass(frozen=True)
class Identity:
    """The names in a certificate. `hosts` has its DNS names, and is empty if the certificate has a node URI."""

    names: tuple[str, ...]
    hosts: tuple[str, ...]
    serial: int
    #: The earliest expiry in the chain, in Unix seconds.
    expires_at: float
    #: PEM certificates, from the subject's up to the trusted CA's.
    chain: tuple[str, ...] = field(repr=False)
    #: The start of the validity period plus `BACKDATE_SECONDS`, in Unix seconds.
    issued_at: float = 0.0
    #: The host names and IP addresses for which clients accept the certificate.
    server_names: frozenset[str] = frozenset()
    #: Whether the chain ends at a CA that `qmgr tls init` has created.
    has_qmgr_ca: bool = False
    #: The serial of the intermediate certificate that signed it, or 0 if the CA did.
    issuer_serial: int = 0
    #: Whether that intermediate has the CA's own name, as under a CA of release 0.1.0. Some clients refuse that.
    has_self_issued_issuer: bool = False

    @classmethod
    def from_session(cls, session: ssl.SSLObject) -> Self:
        """Return the identity of the peer of `session`, whose handshake must be complete."""
        # The public get_verified_chain came with Python 3.13, and gives only undecoded bytes.
        chain = session._sslobj.get_verified_chain()  # type: ignore[attr-defined]
        certificate_infos = [certificate.get_info() for certificate in chain]
        alternative_names = certificate_infos[0].get("subjectAltName", ())
        names = [node for kind, value in alternative_names if kind == "URI" and (node := parse_node_uri(value))]
        hosts = []
        # With a node URI, the DNS names are only for HTTPS: another node on a host named "hq" is not the node HQ.
        if not names:
            names = [value for rdn in certificate_infos[0]["subject"] for kind, value in rdn if kind == "commonName"]
            hosts = [value.lower() for kind, value in alternative_names if kind == "DNS"]
        ca_name = certificate_infos[-1]["subject"]
        intermediate = certificate_infos[1] if len(chain) > 2 else None
        return cls(
            names=tuple(unicodedata.normalize("NFC", name) for name in names),
            hosts=tuple(hosts),
            serial=int(certificate_infos[0]["serialNumber"], 16),
            expires_at=float(min(ssl.cert_time_to_seconds(info["notAfter"]) for info in certificate_infos)),
            chain=tuple(certificate.public_bytes() for certificate in chain),
            issued_at=float(ssl.cert_time_to_seconds(certificate_infos[0]["notBefore"]) + BACKDATE_SECONDS),
            server_names=frozenset(
                normalize_host(value) if kind == "IP Address" else value.lower()
                for kind, value in alternative_names
                if kind in ("DNS", "IP Address")
            ),
            has_qmgr_ca=any(value.startswith(CA_NAME_PREFIX) for rdn in ca_name for _, value in rdn),
            issuer_serial=int(intermediate["serialNumber"], 16) if intermediate else 0,
            has_self_issued_issuer=intermediate is not None and intermediate["subject"] == ca_name,
        )

    @property
    def enrolled_at(self) -> int:
        """The enrolment time, in Unix microseconds. See `qmgr.tls.serials`."""
        return get_enrolment_time(self.serial, self.issued_at)

    def is_valid_at(self, unix_time: float) -> bool:
        """Return whether `unix_time` is within the certificate's validity period."""
        return self.issued_at - BACKDATE_SECONDS <= unix_time <= self.expires_at

    def is_node(self, name: str) -> bool:
        """Return whether the certificate identifies the node `name`. A wildcard matches no node."""
        if unicodedata.normalize("NFC", name) in self.names:
            return True
        try:
            return bool(self.hosts) and name.encode("idna").decode().lower() in self.hosts
        except UnicodeError:
            return False

    def __str__(self) -> str:
        names = [name if name.isprintable() else repr(name) for name in dict.fromkeys(self.names + self.hosts)]
        return f"{', '.join(names) or 'no name'} (serial {self.serial:x})"
