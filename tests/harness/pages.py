"""Runs the examples of a Markdown page, in order, in one shell and one empty directory.

    ```sh        is run, and must succeed
    ```console   each `$ command` is run, and must print the lines below it, in which `...` matches any text
    ```python    is run as a script

A comment on the line before a block changes that:

    <!-- file: NAME -->                        saves a block of any kind
    <!-- run by: tests/x/test_y.py -->         skips it, because that test file runs it
    <!-- not run: needs root -->               or `needs a second machine`

A console command that only reads (see READ_ONLY_COMMAND) is repeated until it prints the page's output.
Every port on 127.0.0.1 or localhost is replaced by a free one, also in the file that `qmgr init` writes.

tests/project/test_pages.py fails for a page with unmarked examples, unless a test passes its path as a literal to
`run_page`.
"""

import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from shlex import quote
from textwrap import dedent
from typing import NamedTuple

from tests.harness.nodes import reserve_port
from tests.harness.waiting import wait_until

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(?: *<!-- (.*?) -->\n)? *```(\w*).*\n((?s:.*?))^ *```$", re.MULTILINE)
RUNNABLE = {"sh", "console", "python"}
SKIP_MARKS = ("not run: needs root", "not run: needs a second machine")
READ_ONLY_COMMAND = re.compile(r"qmgr( -\S+ \S+)* (status|trace|\w+ (list|show|browse|search|status))\b")
PORT = re.compile(r"\b(127\.0\.0\.1|localhost):(\d+)")
SHIM = """#!/bin/sh
if [ "$1" != init ]; then exec {python} -m qmgr "$@"; fi
{python} -m qmgr "$@" && sed -i 's/:1414"/:{channels}"/; s/:9414"/:{http}"/' qmgr.toml
"""


class Block(NamedTuple):
    mark: str
    language: str
    text: str

    @property
    def is_run(self):
        return self.language in RUNNABLE and not self.mark


def read_blocks(page):
    """Return the code blocks of `page`, a path relative to the checkout."""
    matches = BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))
    return [Block(mark, language, dedent(text)) for mark, language, text in matches]


class Shell:
    def __init__(self, directory, ports):
        self.directory = directory
        self.working_directory = directory / "work"
        self.working_directory.mkdir()
        shim = directory / "qmgr"
        shim.write_text(SHIM.format(python=quote(sys.executable), channels=ports["1414"], http=ports["9414"]))
        shim.chmod(0o755)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("QMGR_")}
        environment["PATH"] = os.pathsep.join([str(directory), os.path.dirname(sys.executable), os.environ["PATH"]])
        self.run_count = 0
        self.process = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.working_directory,
            env=environment,
            process_group=0,
        )

    def run(self, script):
        """Run `script`, and return its output."""
        self.run_count += 1
        output_path = self.directory / f"{self.run_count}.out"
        self.process.stdin.write(f"{{\n{script}\n}} > {quote(str(output_path))} 2>&1 < /dev/null\necho done\n")
        self.process.stdin.flush()
        assert self.process.stdout.readline(), f"The script exited with an error:\n{script}\n{output_path.read_text()}"
        return output_path.read_text()

    def close(self):
        with self.process, suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def run_page(page, directory, before=":", after=":"):
    """Run the page's blocks, and return the output of each. `before` and `after` are scripts for the same shell."""
    ports = defaultdict(reserve_port)

    def replace_ports(text):
        return PORT.sub(lambda match: f"{match[1]}:{ports[match[2]]}", text)

    shell, outputs = Shell(directory, ports), []
    try:
        shell.run(replace_ports(before))
        for block in read_blocks(page):
            mark, language, text = block.mark, block.language, replace_ports(block.text)
            if mark.startswith("file: "):
                shell.run(f"printf %s {quote(text)} > {quote(mark.removeprefix('file: '))}")
            elif not block.is_run:
                continue
            elif language == "sh":
                outputs.append(shell.run(text))
            elif language == "python":
                outputs.append(shell.run(f"python -c {quote(text)}"))
            elif language == "console":
                steps = re.split(r"^\$ (.*)\n", text, flags=re.MULTILINE)[1:]
                outputs.append(
                    "".join(_expect_output(shell, *step) for step in zip(steps[::2], steps[1::2], strict=True))
                )
        shell.run(replace_ports(after))
    finally:
        shell.close()
    return outputs


def _expect_output(shell, command, expected):
    pattern = re.compile(".*".join(re.escape(" ".join(part.split())) for part in expected.split("...")))
    outputs = []

    def is_output_expected():
        outputs.append(shell.run(command))
        return pattern.fullmatch(" ".join(outputs[-1].split()))

    timeout = 40 if READ_ONLY_COMMAND.match(command) else 0
    wait_until(is_output_expected, lambda: f"`{command}` to print\n{expected}but it printed\n{outputs[-1]}", timeout)
    return outputs[-1]
