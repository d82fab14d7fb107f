"""Runs programs that use the AMQP clients of other languages, which `scripts/amqp-clients fetch` downloads.

A test is skipped if its client is missing, unless `QMGR_REQUIRE_CLIENTS` is set, as it is in CI.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
CLIENTS_DIRECTORY = CHECKOUT / ".cache" / "amqp"
TIMEOUT_SECONDS = 140

# These options shorten the start of a JVM, which dominates a test's duration.
_JVM_OPTIONS = ["-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-Dfile.encoding=UTF-8"]


def require_client(name, path, program=None):
    """Skip or fail the test unless `path` exists and `program` is on PATH. `name` is the script's name for them."""
    if path.exists() and (program is None or shutil.which(program)):
        return
    message = f"{path if not path.exists() else program} is missing: run scripts/amqp-clients fetch {name}"
    if os.environ.get("QMGR_REQUIRE_CLIENTS"):
        pytest.fail(message)
    pytest.skip(message)


def get_client_directory(name, program=None):
    """Return the directory of the client `name`: node, spring-rabbit, jms, perf-test or go."""
    require_client(name, CLIENTS_DIRECTORY / name / "fetched.json", program)
    return CLIENTS_DIRECTORY / name


def build_node_command(script, *arguments):
    """Return the command that runs the CommonJS file `script`, which may `require` amqplib and rhea."""
    modules_directory = get_client_directory("node", "node") / "node_modules"
    return ["env", f"NODE_PATH={modules_directory}", "node", str(script), *map(str, arguments)]


def build_java_command(client, main, *arguments):
    """Return the command that runs `main`, a .java file or a class name, with the jars of `client`."""
    class_path = f"{get_client_directory(client, 'java')}/*"
    logging_option = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    return ["java", *_JVM_OPTIONS, logging_option, "-cp", class_path, str(main), *map(str, arguments)]


def run_client(command, env=None, timeout=TIMEOUT_SECONDS):
    """Run `command` with `env` added to the environment, assert that it succeeds, and return its standard output."""
    process = _run_process(command, env, timeout)
    assert process.returncode == 0, f"exit status {process.returncode}\n{process.stdout}\n{process.stderr}"
    return process.stdout


def run_node_script(script, *arguments, env=None, timeout=TIMEOUT_SECONDS):
    """Run the command of `build_node_command` with `run_client`."""
    return run_client(build_node_command(script, *arguments), env, timeout)


def run_java_program(client, main, *arguments, env=None, timeout=TIMEOUT_SECONDS):
    """Run the command of `build_java_command` with `run_client`."""
    return run_client(build_java_command(client, main, *arguments), env, timeout)


def list_go_tests():
    """Return the names of the tests in amqp091-go's integration_test.go."""
    source = (get_client_directory("go") / "integration_test.go.txt").read_text()
    return re.findall(r"^func (Test\w+)\(t \*testing\.T\)", source, re.MULTILINE)


def run_go_tests(url, names, timeout=TIMEOUT_SECONDS):
    """Run amqp091-go's tests `names` against the broker at `url`.

    Returns a dict from each name to PASS, FAIL or SKIP, and the output. A test that did not finish is not in the dict.
    """
    pattern = f"^({'|'.join(names)})$"
    command = [get_client_directory("go") / "integration.test", "-test.v", "-test.run", pattern]
    process = _run_process([*command, f"-test.timeout={timeout}s"], {"AMQP_URL": url}, timeout + 5)
    output = process.stdout + process.stderr
    return {name: result for result, name in re.findall(r"^--- (\w+): (\w+) ", output, re.MULTILINE)}, output


def _run_process(command, env, timeout):
    try:
        return subprocess.run(
            command,
            env=os.environ | {"LC_ALL": "C.UTF-8"} | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        output = b"\n".join([error.stdout or b"", error.stderr or b""]).decode(errors="replace")
        raise AssertionError(f"the client did not exit within {timeout} s:\n{output}") from None
