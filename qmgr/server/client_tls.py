"""TLS for the listeners that clients connect to. They use it unless they are on loopback or `insecure` is set."""

import ipaddress
import ssl
from pathlib import Path

from qmgr.errors import ConfigError
from qmgr.server.tcp_listener import TcpListener
from qmgr.tls import files
from qmgr.tls.credentials import Credentials


def create_server_context(tls_dir: Path, purpose: str) -> ssl.SSLContext:
    """Return a context with the certificate in `tls_dir`, or raise a `ConfigError` that names `purpose`.

    Clients authenticate by token, so they need no certificate. TLS 1.2 is allowed, for older platforms.
    """
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(tls_dir / files.CERTIFICATE, tls_dir / files.KEY, password="")
    except OSError as error:
        raise ConfigError(f"The certificate and key in {tls_dir} cannot serve {purpose}: {error}.") from None
    return context


def select_server_context(directory_context: ssl.SSLContext, credentials: Credentials | None) -> ssl.SSLContext:
    """Return the context for a new connection: `directory_context`, or one with the renewal of `credentials`."""
    return credentials.select_listener_context(directory_context) if credentials else directory_context


def is_loopback_only(listener: TcpListener) -> bool:
    """Return whether every socket of `listener` is bound to a loopback address."""
    return all(ipaddress.ip_address(socket.getsockname()[0]).is_loopback for socket in listener.sockets)
