"""Runs commands: in this process, which is fast, or in a subprocess, optionally on a terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from tempfile import TemporaryFile
from typing import NamedTuple
from unittest import mock

from qmgr.cli import cli
from tests.harness.nodes import QMGR


class CommandResult(NamedTuple):
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.data.splitlines()]


def run_cli(*arguments, input=b"", status=0):
    """Run `qmgr ARGUMENTS` in this process, with real files as its streams, and check its exit status."""
    with TemporaryFile("w+") as stdin, TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        stdin.buffer.write(input)
        stdin.seek(0)
        with mock.patch.object(sys, "stdin", stdin), redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                cli(list(map(str, arguments)), prog_name="qmgr")
            except SystemExit as system_exit:
                exit_status = system_exit.code
        stdout.seek(0)
        stderr.seek(0)
        result = CommandResult(stdout.buffer.read(), stderr.read())
    assert exit_status == status, (exit_status, result)
    return result


def get_node_options(node):
    return ["-c", str(node.network.path), "-n", node.name]


def bind_cli(node):
    """Return a function that runs commands against `node`, as `run_cli` does."""
    return lambda *arguments, **options: run_cli(*get_node_options(node), *arguments, **options)


def spawn_cli(node, *arguments, **streams):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
    return subprocess.Popen([*QMGR, *get_node_options(node), *map(str, arguments)], **streams)


def run_on_terminal(node, *arguments, input=b""):
    """Run a command on a pseudo-terminal, and return its exit status and output."""
    controller, terminal = pty.openpty()
    with (
        spawn_cli(node, *arguments, stdin=terminal, stdout=terminal, stderr=terminal) as process,
        open(controller, "rb", 0) as terminal_output,
    ):
        os.close(terminal)
        os.write(controller, input)
        output = b""
        # Linux reports the end of a terminal's output as an error.
        with suppress(OSError):
            while chunk := terminal_output.read(65536):
                output += chunk
        return process.wait(), output.decode()
