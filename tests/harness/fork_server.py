"""Starts `qmgr` commands by forking a process that has imported the daemon's modules.

Those imports take longer than most tests. Each command is still a process of its own, which runs `qmgr.__main__`.
"""

import atexit
import functools
import gc
import importlib
import itertools
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress

#: Commands alternate between two servers, so that consecutive ones have different hash seeds.
_server_indexes = itertools.cycle(range(2))
_MAX_REQUEST_SIZE = 1 << 18
#: The prefixes of the variables that Python or the C library reads only as a process starts.
_STARTUP_VARIABLES = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "MALLOC_", "GLIBC_", "OPENSSL_")


def _get_startup_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(_STARTUP_VARIABLES)}


_server_variables = _get_startup_variables(os.environ)
_server_variables.pop("PYTHONDONTWRITEBYTECODE", None)


def can_fork(environment):
    """Return whether a forked command would honour all the variables in `environment`."""
    return _get_startup_variables(environment) == _server_variables


class ForkedCommand:
    """`qmgr ARGUMENTS` with its output in the file `log`. It has the process control methods of `subprocess.Popen`."""

    def __init__(self, arguments, log, environment):
        self.args = arguments
        self.returncode = None
        self._status_socket, monitor_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with monitor_socket:
            request = json.dumps([os.getcwd(), arguments, dict(environment)]).encode()
            socket.send_fds(_start_server(next(_server_indexes)), [request], [monitor_socket.fileno(), log.fileno()])
        self.pid = int(self._status_socket.recv(32))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._status_socket, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            # The status stays in the socket, for any other thread that waits.
            self.returncode = int(self._status_socket.recv(32, socket.MSG_PEEK))
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._status_socket.close()


@functools.cache
def _start_server(index):
    """Return the socket of the server `index`, which exits when that is closed."""
    client_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_socket:
        server = subprocess.Popen([sys.executable, "-P", __file__], stdin=server_socket, env=_server_variables)
    atexit.register(server.wait)
    atexit.register(client_socket.close)
    return client_socket


def _serve_requests():
    """Fork a command for each request on standard input. It returns only in a command's process."""
    for module in ("qmgr.cli", "qmgr.daemon.lifecycle"):
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server_socket = socket.socket(fileno=0)
    while True:
        request, descriptors, _, _ = socket.recv_fds(server_socket, _MAX_REQUEST_SIZE, 2)
        if not request:
            os._exit(0)
        if not os.fork():
            break
        for descriptor in descriptors:
            os.close(descriptor)

    status_descriptor, log_descriptor = descriptors
    server_socket.close()
    os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    os.close(log_descriptor)
    _fork_with_monitor(status_descriptor)
    directory, arguments, environment = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.path.insert(0, directory)
    sys.argv[1:] = arguments


def _fork_with_monitor(status_descriptor):
    """Return in a child process. The parent writes the child's id, and later its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        with suppress(OSError, KeyboardInterrupt):
            os.write(status_descriptor, b"%d" % pid)
            os.write(status_descriptor, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(status_descriptor)


if __name__ == "__main__":
    _serve_requests()
    runpy.run_module("qmgr", run_name="__main__", alter_sys=True)
