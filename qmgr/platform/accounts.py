"""Local users and groups, and the identity of a process that has connected to a Unix socket."""

import grp
import os
import pwd
import socket
import struct
from collections.abc import Callable
from typing import Final, NamedTuple

#: `struct ucred`: the process id, user id and group id.
_CREDENTIALS: Final = struct.Struct("iII")


class PeerProcess(NamedTuple):
    """The process at the other end of a Unix socket."""

    user: str
    #: 0 if the process is in a PID namespace that this one cannot see.
    pid: int


def get_peer_process(getsockopt: Callable[[int, int, int], bytes]) -> PeerProcess:
    """Return the peer of the connected Unix socket whose `getsockopt` method is given."""
    pid, uid, _ = _CREDENTIALS.unpack(getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return PeerProcess(get_user_name(uid), pid)


def get_user_name(uid: int | None = None) -> str:
    """Return the name of the user `uid`, by default this process's, or "user UID" if it has none."""
    uid = os.geteuid() if uid is None else uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def get_group_id(name: str) -> int:
    """Return the id of the group `name`. Raises `KeyError` if there is no such group."""
    return grp.getgrnam(name).gr_gid
