"""Opens outgoing TCP connections, directly or through an HTTP proxy."""

import base64
import errno
import ipaddress
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Final

import h11
import trio

from qmgr.config.proxy import Proxy
from qmgr.config.secrets import resolve_secret
from qmgr.config.units import split_address
from qmgr.errors import ConfigError

#: The most bytes that are read of a proxy's response.
MAX_RESPONSE_SIZE: Final = 32 << 10
#: Seconds between the starts of the connections to two IP addresses of one name, as RFC 8305 recommends.
CONNECTION_ATTEMPT_DELAY: Final = 0.25


class DialError(Exception):
    """A connection could not be opened. The message is a clause that names the address or the proxy, and the cause."""


async def open_stream(address: str, proxy: Proxy | None = None) -> trio.SocketStream:
    """Return a stream to the "host:port" `address`, through `proxy` if there is one, which then resolves the host.

    The caller sets the timeout, and runs TLS on the stream. Raises `DialError`.
    """
    if proxy is None:
        return await _connect(address, address)
    request = await _build_connect_request(address, proxy)
    stream = await _connect(proxy.address, f"the proxy {proxy.url}")
    try:
        await _open_tunnel(stream, request, address, proxy)
    except BaseException:
        await trio.aclose_forcefully(stream)
        raise
    return stream


def is_ip_address(host: str) -> bool:
    """Return whether `host` is an IP address, and not a name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


async def resolve_address(address: str) -> list[str]:
    """Return the IP addresses of the host in `address`, in the resolver's order. Raises `DialError`."""
    try:
        address_infos = await trio.socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise DialError(_describe_failure(address, error)) from None
    flags = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
    # Unlike the socket address's first item, this includes the zone of a link-local address.
    return list(dict.fromkeys(socket.getnameinfo(info[4], flags)[0] for info in address_infos))


async def connect_to_any(
    ip_addresses: Sequence[str], port: int, on_failure: Callable[[str, str], None]
) -> tuple[str, trio.SocketStream] | None:
    """Return the first of `ip_addresses` that accepts a connection and its stream, or None if all fail.

    Attempts begin in order, and overlap. `on_failure` gets each IP address that fails, and a clause with the cause.
    """
    connections: list[tuple[str, trio.SocketStream]] = []

    async def try_connect(ip_address: str, failed_event: trio.Event) -> None:
        try:
            connections.append((ip_address, await trio.open_tcp_stream(ip_address, port)))
            nursery.cancel_scope.cancel()
        except OSError as error:
            on_failure(ip_address, _describe_socket_error(error))
            failed_event.set()

    result = None
    try:
        async with trio.open_nursery() as nursery:
            for ip_address in ip_addresses:
                nursery.start_soon(try_connect, ip_address, failed_event := trio.Event())
                with trio.move_on_after(CONNECTION_ATTEMPT_DELAY):
                    await failed_event.wait()
        result = connections.pop(0) if connections else None
    finally:
        for _, unused_stream in connections:
            unused_stream.socket.close()
    return result


async def _connect(address: str, subject: str) -> trio.SocketStream:
    try:
        return await trio.open_tcp_stream(*split_address(address))
    except (OSError, UnicodeError) as error:
        raise DialError(_describe_failure(subject, error)) from None


def _describe_failure(subject: str, error: OSError | UnicodeError) -> str:
    if isinstance(error, (socket.gaierror, UnicodeError)):
        return f"the name in {subject} does not resolve ({getattr(error, 'strerror', error)})"
    return f"{subject} {_describe_socket_error(error)}"


def _describe_socket_error(error: OSError) -> str:
    cause = error.__cause__ if error.errno is None and error.__cause__ else error
    while isinstance(cause, BaseExceptionGroup):
        cause = cause.exceptions[0]
    error_number = getattr(cause, "errno", None)
    if error_number == errno.ECONNREFUSED:
        return "refused the connection"
    return f"cannot be reached ({os.strerror(error_number) if error_number else cause})"


async def _build_connect_request(address: str, proxy: Proxy) -> h11.Request:
    host, port = split_address(address)
    try:
        target = (f"[{host}]".encode("ascii") if ":" in host else host.encode("idna")) + b":%d" % port
    except UnicodeError:
        raise DialError(f"the name in {address} is not a host name that the proxy {proxy.url} can resolve") from None
    headers = [(b"Host", target)]
    if proxy.credentials:
        try:
            credentials = await trio.to_thread.run_sync(
                resolve_secret, "proxy_credentials", proxy.credentials, proxy.base_directory, abandon_on_cancel=True
            )
        except ConfigError as error:
            raise DialError(f"the proxy {proxy.url} was not dialled: {error}") from None
        if ":" not in credentials or "\n" in credentials:
            raise DialError(f"the proxy {proxy.url} was not dialled: proxy_credentials is not one line, user:password")
        token = base64.b64encode(credentials.encode(errors="surrogateescape"))
        headers.append((b"Proxy-Authorization", b"Basic " + token))
    return h11.Request(method="CONNECT", target=target, headers=headers)


async def _open_tunnel(stream: trio.SocketStream, request: h11.Request, address: str, proxy: Proxy) -> None:
    """No error quotes the response, since a proxy may repeat the request's credentials in it."""
    subject = f"the proxy {proxy.url}"
    connection = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_RESPONSE_SIZE)
    received_bytes = 0
    try:
        await stream.send_all(connection.send(request) + connection.send(h11.EndOfMessage()))
        while not isinstance(event := connection.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                if received_bytes >= MAX_RESPONSE_SIZE:
                    raise DialError(f"{subject} sent more than {MAX_RESPONSE_SIZE:,} bytes of response headers")
                if not (data := await stream.receive_some(MAX_RESPONSE_SIZE - received_bytes)):
                    raise trio.BrokenResourceError
                if not received_bytes and not b"HTTP/".startswith(data[:5]):
                    # h11 would wait for the empty line that ends the headers.
                    raise h11.RemoteProtocolError("illegal status line")
                received_bytes += len(data)
                connection.receive_data(data)
    except trio.BrokenResourceError:
        raise DialError(f"{subject} closed the connection before it replied to CONNECT {address}") from None
    except h11.RemoteProtocolError:
        raise DialError(f"{subject} sent a response that is not HTTP. Check the port in `proxy`") from None
    if not 200 <= event.status_code < 300:
        status = str(event.status_code)
        with suppress(ValueError):
            status += f" {HTTPStatus(event.status_code).phrase}"
        advice = _get_advice(event.status_code, address, proxy)
        raise DialError(f"{subject} replied {status} to CONNECT {address}. {advice}")
    if connection.trailing_data[0]:
        # A node sends nothing until its client has.
        raise DialError(f"{subject} did not open a tunnel to a qmgr node at {address}: unexpected data followed")


def _get_advice(status_code: int, address: str, proxy: Proxy) -> str:
    # Some proxies send 401 for a wrong password.
    if status_code in (HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, HTTPStatus.UNAUTHORIZED):
        if proxy.credentials:
            return "Check proxy_credentials, and that the proxy accepts Basic authentication"
        return "Set proxy_credentials"
    if status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "Check that the peer is running, and that the proxy can resolve and reach it"
    return f"Check that the proxy allows CONNECT to that host and to port {split_address(address)[1]}"
