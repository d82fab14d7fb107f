"""Runs a test's own daemon under strace, and reads the trace."""

import re
import shutil
from typing import NamedTuple

import pytest

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")

_CALL = re.compile(r"(\w+)\((\d+)<(.*?)>[,)](.*) += \d+( \(DELAYED\))?")
_UNFINISHED_SUFFIX = " <unfinished ...>"


class Call(NamedTuple):
    name: str
    descriptor: int
    #: A path, or a socket's type and addresses.
    target: str
    data: bytes
    thread: int
    #: The line numbers at which the call began and returned. They differ if another thread made a call in between.
    start: int
    end: int


def build_strace_prefix(output, *options):
    """Return a `prefix` for `Node.launch`. With -D the daemon stays the test's child, and strace ends with it."""
    return ["strace", "-D", "-f", "--seccomp-bpf", "-o", str(output), *options]


def build_io_trace_prefix(output, *options):
    calls = "read,recvfrom,write,writev,sendto,sendmsg,pwrite64,pwritev,pwritev2,fsync,fdatasync"
    return build_strace_prefix(output, "-yy", "-x", "-s", "300000", "-e", f"trace={calls}", *options)


def read_traced_calls(output):
    """Return the traced calls of all threads that were made on a descriptor and succeeded, ordered by their start."""
    calls, unfinished_calls = [], {}
    for number, line in enumerate(output.read_text().splitlines()):
        thread, text = line.split(maxsplit=1)
        start = number
        if text.endswith(_UNFINISHED_SUFFIX):
            unfinished_calls[thread] = number, text.removesuffix(_UNFINISHED_SUFFIX)
            continue
        if text.startswith("<... "):
            start, call_prefix = unfinished_calls.pop(thread)
            text = call_prefix + text.partition(" resumed>")[2]
        if match := _CALL.fullmatch(text):
            name, descriptor, target, arguments, _ = match.groups()
            calls.append(Call(name, int(descriptor), target, _decode_strings(arguments), int(thread), start, number))
    return sorted(calls, key=lambda call: call.start)


def _decode_strings(arguments):
    strings = re.findall(r'"((?:[^"\\]+|\\.)*+)"', arguments)
    return "".join(strings).encode().decode("unicode_escape").encode("latin-1")
