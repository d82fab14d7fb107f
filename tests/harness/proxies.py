"""Real HTTP proxies, which listen on loopback: tinyproxy and nginx."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.harness.nodes import reserve_port
from tests.harness.waiting import wait_until


def require_program(name):
    """Return the path of the program `name`. Without it, skip the test, or fail it in CI."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        report = pytest.fail if os.environ.get("QMGR_REQUIRE_CLIENTS") else pytest.skip
        report(f"{name} is not installed. On Debian, run: apt install {name}")
    return path


@contextmanager
def _run_server(command, port, log_path):
    def is_listening():
        assert process.poll() is None, log_path.read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with log_path.open("ab") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def run_tinyproxy(directory, *settings):
    """Return a context manager that runs tinyproxy with the lines `settings`, and yields its URL."""
    port, path = reserve_port(), directory / "tinyproxy.conf"
    path.write_text("\n".join([f"Port {port}", "Listen 127.0.0.1", "LogLevel Connect", *settings, ""]))
    return _run_server([require_program("tinyproxy"), "-d", "-c", path], port, directory / "tinyproxy.log")


def run_nginx(directory, upstream_address):
    """Return a context manager that runs nginx as a reverse proxy with default buffers, and yields its URL."""
    port, path = reserve_port(), directory / "nginx.conf"
    temporary_paths = "".join(
        f"{name}_temp_path {directory}/nginx-{name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    path.write_text(
        f"daemon off; master_process off; pid {directory}/nginx.pid; error_log stderr; events {{}}"
        f"http {{ access_log off; {temporary_paths} server {{ listen 127.0.0.1:{port};"
        f"location / {{ proxy_pass http://{upstream_address}; proxy_set_header Host $http_host; }} }} }}"
    )
    return _run_server([require_program("nginx"), "-e", "stderr", "-c", path], port, directory / "nginx.log")
