"""The keys `tls_hosts` and `certificate_lifetime` of a node."""

import ipaddress
import re
from contextlib import suppress
from typing import Final

from qmgr.config import readers
from qmgr.config.model import MAX_CERTIFICATE_LIFETIME
from qmgr.errors import BadRequest

MIN_CERTIFICATE_LIFETIME: Final = 10.0
_HOST_NAME: Final = re.compile(r"(\*\.)?[\w-]+(\.[\w-]+)*\.?", re.ASCII)
_MAX_HOST_NAME_LENGTH: Final = 253


def read_certificate_host(value: object) -> str:
    """Read a host name or an IP address, without a port."""
    host = readers.read_text(value).strip()
    with suppress(ValueError):
        return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]").partition("%")[0]))
    with suppress(UnicodeError):
        ascii_host = host.encode("idna").decode()
        if _HOST_NAME.fullmatch(ascii_host) and len(ascii_host) <= _MAX_HOST_NAME_LENGTH:
            return host
    raise BadRequest(f'{host!r:.80} is neither a host name nor an IP address. Omit any port, as in "hq.example.com".')


def read_certificate_lifetime(value: object) -> float:
    """Read a duration that a certificate may last, in seconds."""
    seconds = readers.read_duration(value)
    if not MIN_CERTIFICATE_LIFETIME <= seconds <= MAX_CERTIFICATE_LIFETIME:
        raise BadRequest(
            f"A certificate's lifetime must be from {MIN_CERTIFICATE_LIFETIME:g}s to "
            f"{MAX_CERTIFICATE_LIFETIME / 86400:g}d, the longest that Apple's systems accept, not {value!r:.60}."
        )
    return seconds
