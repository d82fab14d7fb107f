"""`python restricted_platform.py PLATFORM MODULE [ARGUMENT...]` runs MODULE without the features that PLATFORM lacks.

The standard library is imported first, since its Unix implementation needs those features.
"""

import asyncio
import os
import runpy
import select
import shutil  # noqa: F401
import signal
import socket
import ssl  # noqa: F401
import sys
import time

LINUX_ATTRIBUTES = {
    select: "epoll POLLRDHUP",
    socket: "MSG_NOSIGNAL SO_PEERCRED TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_CORK TCP_QUICKACK SOCK_NONBLOCK",
    os: "O_PATH O_DIRECT O_TMPFILE fdatasync posix_fallocate posix_fadvise eventfd pipe2 sched_getaffinity getrandom",
    time: "CLOCK_BOOTTIME",
}
UNIX_ATTRIBUTES = {
    select: "poll POLLIN POLLOUT POLLHUP POLLERR",
    socket: "AF_UNIX MSG_DONTWAIT",
    os: "fork register_at_fork getuid geteuid getgid chown readv writev pread pwrite uname killpg O_NONBLOCK "
    "O_DIRECTORY O_NOFOLLOW O_CLOEXEC",
    signal: "SIGPIPE SIGHUP SIGKILL SIGUSR1 SIGALRM alarm setitimer pthread_sigmask",
    time: "clock_gettime clock_gettime_ns CLOCK_MONOTONIC",
}
UNIX_MODULES = ("fcntl", "grp", "pwd", "resource", "termios", "tty", "syslog")


def remove_attributes(names_by_module):
    for module, names in names_by_module.items():
        for name in names.split():
            vars(module).pop(name, None)


def create_tcp_socket_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client_socket = socket.create_connection(listener.getsockname())
        return listener.accept()[0], client_socket


def reject_reader(*arguments):
    raise NotImplementedError


def main():
    platform, module, *arguments = sys.argv[1:]
    remove_attributes(LINUX_ATTRIBUTES)
    asyncio.selector_events.selectors.DefaultSelector = asyncio.selector_events.selectors.SelectSelector
    if platform == "windows":
        remove_attributes(UNIX_ATTRIBUTES)
        sys.modules.update(dict.fromkeys(UNIX_MODULES))
        socket.socketpair = create_tcp_socket_pair
        # The default event loop of Windows has no `add_reader`.
        asyncio.SelectorEventLoop.add_reader = reject_reader
    sys.argv, sys.path[0] = [module, *arguments], os.getcwd()
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main()
