"""Reports what the TCP listeners are bound to, and host names that make them unreachable."""

from collections.abc import Iterable, Iterator

from qmgr.api.reports import Problem
from qmgr.config.units import split_address
from qmgr.server.client_tls import is_loopback_only
from qmgr.server.dialing import is_ip_address
from qmgr.server.tcp_listener import TcpListener


def list_bound_addresses(listeners: Iterable[TcpListener]) -> dict[str, list[str]]:
    """Return the "ip:port" of each socket, by the setting of its listener."""
    return {listener.setting: _format_sockets(listener) for listener in listeners if listener.sockets}


def iter_listener_problems(listeners: Iterable[TcpListener]) -> Iterator[Problem]:
    """Yield a problem for each listener whose host name resolved only to loopback, as Debian's own name does."""
    for listener in listeners:
        if listener.address and is_loopback_only(listener):
            host, port = split_address(listener.address)
            is_localhost = host.lower().rstrip(".").removesuffix(".localdomain").rpartition(".")[2] in (
                "localhost",
                "ip6-localhost",
            )
            if not is_ip_address(host) and not is_localhost:
                yield Problem(
                    listener.setting,
                    f"On this machine, {host} resolves only to loopback, so the node listens on "
                    f"{', '.join(_format_sockets(listener))}, which no other machine can reach. "
                    f'Set {listener.setting} = "0.0.0.0:{port}" and reload, or correct /etc/hosts and restart.',
                )


def _format_sockets(listener: TcpListener) -> list[str]:
    socket_addresses = (listening_socket.getsockname()[:2] for listening_socket in listener.sockets)
    return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in socket_addresses]
