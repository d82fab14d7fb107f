"""The files in systemd/, installed in a directory that serves as the file system's root."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

UNIT_DIRECTORY = Path(__file__).parents[2] / "systemd"
SERVICES = sorted(path.name for path in UNIT_DIRECTORY.glob("*.service"))
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")


def run_command(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def relocate_paths(text, root):
    text = re.sub(r"/(etc|var/lib|var/backups|srv)/qmgr", lambda match: f"{root}{match[0]}", text)
    return text.replace("/opt/qmgr/bin", os.path.dirname(sys.executable))


def create_directories(root):
    """Create the directories of tmpfiles.conf, owned by the user that runs the test."""
    text = re.sub(r" (qmgr qmgr|root root)", " - -", (UNIT_DIRECTORY / "tmpfiles.conf").read_text())
    (rules_path := root / "tmpfiles.conf").write_text(relocate_paths(text, root))
    assert run_command("systemd-tmpfiles", "--create", rules_path) == ""


@cache
def _expand_syscall_group(name):
    if not name.startswith("@"):
        return {name}
    lines = [line.strip() for line in run_command("systemd-analyze", "syscall-filter", name).splitlines()[1:]]
    return set().union(*(_expand_syscall_group(line) for line in lines if line and not line.startswith("#")))


class Unit:
    def __init__(self, name, instance, root):
        text = relocate_paths(re.sub("(?m)^#.*", "", (UNIT_DIRECTORY / name).read_text()), root)
        self._text = re.sub("%(.)", lambda match: {"i": instance, "%": "%"}[match[1]], text)
        self._root = root

    def get_lines(self, key):
        return re.findall(f"^{key}=(.*)$", self._text, re.MULTILINE)

    def get_words(self, key):
        return shlex.split(" ".join(self.get_lines(key)))

    @property
    def variables(self):
        return dict(word.split("=", 1) for word in self.get_words("Environment"))

    def get_command(self, key="ExecStart"):
        words = []
        for word in self.get_words(key):
            words += self.variables[word[1:]].split() if re.fullmatch(r"\$\w+", word) else [word.replace("$$", "$")]
        return words

    def launch(self, key="ExecStart", prefix=(), path=os.environ["PATH"], **popen_options):
        (directory,) = self.get_words("WorkingDirectory") or ["/"]
        (umask,) = self.get_words("UMask")
        # Bytecode is compiled during installation, because the unit's sandbox cannot write it.
        environment = self.variables | {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        command = [*prefix, *self.get_command(key)]
        return subprocess.Popen(
            command, cwd=directory, env=environment, umask=int(umask, 8), text=True, **popen_options
        )

    def run(self, key="ExecStart", **options):
        """Run the unit's command, and return its exit status and output."""
        with self.launch(key, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
            output = process.stdout.read()
        return process.returncode, output

    @property
    def system_calls(self):
        allowed_calls = set()
        for line in self.get_lines("SystemCallFilter"):
            calls = set().union(*map(_expand_syscall_group, line.removeprefix("~").split()))
            allowed_calls = allowed_calls - calls if line.startswith("~") else allowed_calls | calls
        return allowed_calls

    @property
    def writable_paths(self):
        state_directories = [f"{self._root}/var/lib/{name}" for name in self.get_words("StateDirectory")]
        return [*state_directories, *self.get_words("ReadWritePaths"), "/dev/null"]
