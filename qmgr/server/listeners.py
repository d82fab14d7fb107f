"""Opens listening sockets, and accepts connections on them."""

import errno
import os
import socket
import stat
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Final

import trio

from qmgr.api import local_socket
from qmgr.config.units import split_address
from qmgr.errors import ConfigError, Conflict, InUse
from qmgr.platform import accounts, fsutil
from qmgr.platform.sockets import open_unix_address

BACKLOG: Final = 4096
#: The send buffer of a local connection, which the kernel caps. It holds a whole batch, so that a send does not wait.
LOCAL_BUFFER: Final = 4 << 20


def listen_tcp(address: str, setting: str) -> list[socket.socket]:
    """Return a listening socket for each address that `address` resolves to. `setting` is the key that errors name.

    Raises `InUse` if the port is taken, and `Conflict` if no address can be bound.
    """
    sockets: list[socket.socket] = []
    failure: OSError | UnicodeError | None = None
    try:
        address_infos = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        address_infos, failure = [], error
    for family, socket_address in dict.fromkeys((info[0], info[4]) for info in address_infos):
        try:
            is_dual_stack = family == socket.AF_INET6 and socket_address[0] == "::"
            sockets.append(
                socket.create_server(socket_address, family=family, backlog=BACKLOG, dualstack_ipv6=is_dual_stack)
            )
        except OSError as error:
            failure = error
            if error.errno == errno.EADDRINUSE:
                for open_socket in sockets:
                    open_socket.close()
                raise InUse(f"Cannot listen on {address}: the port is in use by another process.") from None
    if not sockets:
        error_number = getattr(failure, "errno", None)
        cause = os.strerror(error_number) if error_number and error_number > 0 else "the name does not resolve"
        # systemd does not restart on a ConfigError, and at boot the address or the resolver may not be up yet.
        raise Conflict(f"Cannot listen on {address}: {cause}. Set `{setting}` to an address of this machine.")
    return sockets


def listen_local_socket(data_directory: Path, name: str = local_socket.NAME) -> socket.socket:
    """Return the listening local socket. The caller must hold the directory's lock: an existing socket is removed."""
    (data_directory / name).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with open_unix_address(data_directory / name) as path:
        listener.bind(path)
    (data_directory / name).chmod(0o600)
    fsutil.inherit_owner(data_directory / name, data_directory)
    listener.listen(BACKLOG)
    return listener


def grant_group_access(data_directory: Path, group: str | None, name: str = local_socket.NAME) -> None:
    """Open the local socket to one group besides the owner, or to none. The store's files get no group access.

    Raises `ConfigError`, with every owner and mode unchanged.
    """
    path = data_directory / name
    try:
        fsutil.reject_foreign_links(path)
        with ExitStack() as rollback:
            if group is not None:
                group_id = accounts.get_group_id(group)
                for target in data_directory, path:
                    old_status = target.stat()
                    os.chown(target, -1, group_id)
                    rollback.callback(os.chown, target, -1, old_status.st_gid)
                mode = stat.S_IMODE(data_directory.stat().st_mode)
                data_directory.chmod(mode | stat.S_IXGRP)
                rollback.callback(data_directory.chmod, mode)
            path.chmod(0o600 if group is None else 0o660)
            rollback.pop_all()
    except (LookupError, ValueError, OSError) as error:
        if group is None or isinstance(error, FileNotFoundError):
            raise ConfigError(f"Cannot set the mode of the socket {path}: {error}. Restart the node.") from None
        raise ConfigError(
            f"Cannot grant access to the group {group}: it must exist, and this user must be in it."
        ) from None


async def accept_connections(
    listener: socket.socket, nursery: trio.Nursery, serve: Callable[[trio.SocketStream, str], Awaitable[None]]
) -> None:
    """Accept until cancelled, then close `listener`. `serve` runs in `nursery`, with each stream and its host."""
    with trio.socket.from_stdlib_socket(listener) as async_listener:
        while True:
            try:
                connection, remote = await async_listener.accept()
            except OSError:
                # The process is out of descriptors, or the client has already disconnected.
                await trio.sleep(0.1)
                continue
            if connection.family == socket.AF_UNIX:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, LOCAL_BUFFER)
            nursery.start_soon(serve, trio.SocketStream(connection), str(remote[0]) if remote else "")
