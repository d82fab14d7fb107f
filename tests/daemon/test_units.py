"""The units are valid, their commands work, and their sandboxes allow the system calls that those commands make."""

import grp
import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import qmgr
from qmgr.api.operating import GetStatus
from qmgr.errors import ConfigError
from tests.daemon.units import (
    SERVICES,
    UNIT_DIRECTORY,
    Unit,
    create_directories,
    needs_systemd,
    relocate_paths,
    run_command,
)
from tests.harness import Network, wait_until
from tests.harness.files import FAST_RETRIES, ONE_NODE
from tests.harness.syscalls import needs_strace

pytestmark = [needs_systemd, pytest.mark.slow]

#: The name contains a hyphen, which the specifier `%I` would unescape to a slash.
SHOP = "SHOP-1"
FULL_NETWORK = f"""managed_by = "HQ"
{FAST_RETRIES}
[defaults.node]
group = "{grp.getgrgid(os.getgid()).gr_name}"
[nodes.HQ]
address = "<HQ>"
http = "<HTTP>"
[nodes.{SHOP}]
[systems.erp]
node = "HQ"
[systems.lake]
node = "HQ"
[systems.till]
node = "{SHOP}"
[classes.order]
[kafka.destinations.out]
brokers = ["<NOBODY>"]
topic = "orders"
system = "lake"
"""
HANDLERS = """import qmgr
app = qmgr.App("erp")
@app.incoming("order")
def handle_order(message):
    print("received", message.body.decode())
"""


@pytest.fixture
def root(tmp_path):
    create_directories(tmp_path)
    return tmp_path


@pytest.fixture
def start_unit():
    with ExitStack() as stack:

        def launch_unit(unit, **options):
            process = stack.enter_context(unit.launch(**options))
            stack.callback(process.kill)
            return process

        yield launch_unit


def test_units_pass_systemd_verify(tmp_path):
    units = [*SERVICES, "qmgr-backup@.timer"]
    for name in units:
        (tmp_path / name).write_text(relocate_paths((UNIT_DIRECTORY / name).read_text(), tmp_path))
    instances = [f"{tmp_path / name}:{name.replace('@', '@HQ')}" for name in units]
    assert run_command("systemd-analyze", "verify", "--recursive-errors=no", *instances) == ""


@pytest.mark.parametrize("name", SERVICES)
def test_unit_exposure_level_is_below_three(name):
    report = run_command("systemd-analyze", "security", "--offline=true", UNIT_DIRECTORY / name)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) < 3


def test_sysusers_creates_the_user_of_every_unit(tmp_path):
    (tmp_path / "etc").mkdir()
    output = run_command("systemd-sysusers", "--dry-run", f"--root={tmp_path}", UNIT_DIRECTORY / "sysusers.conf")
    units = [Unit(name, "HQ", tmp_path) for name in SERVICES]
    assert {user for unit in units for user in unit.get_words("User")} == set(re.findall(r"user '(.+?)'", output))


def test_invalid_config_fails_reload_and_prevents_restart(root, start_unit):
    net, unit = Network(root / "etc/qmgr", ONE_NODE), Unit("qmgr@.service", "HQ", root)
    daemon = start_unit(unit)
    qmgr.connect(net.path, "HQ", wait=40).close()
    assert unit.run("ExecReload")[0] == 0
    net.write(ONE_NODE + "max_deph = 1")
    status, output = unit.run("ExecReload")
    assert (status, "max_depth" in output, daemon.poll()) == (ConfigError.exit_status, True, None)
    daemon.terminate()
    assert daemon.wait(30) == 0
    status, output = unit.run()
    assert ([str(status)], "max_depth" in output) == (unit.get_words("RestartPreventExitStatus"), True)


def test_watchdog_signal_logs_a_traceback(root, start_unit):
    net, unit = Network(root / "etc/qmgr", ONE_NODE), Unit("qmgr@.service", "HQ", root)
    daemon = start_unit(unit, prefix=["prlimit", f"--core={unit.get_words('LimitCORE')[0]}"], stderr=subprocess.PIPE)
    qmgr.connect(net.path, "HQ", wait=40).close()
    daemon.send_signal(signal.SIGABRT)
    assert "qmgr/daemon/lifecycle.py" in daemon.stderr.read()


def test_backup_replaces_backup_of_same_weekday(root, start_unit):
    net = Network(root / "etc/qmgr", ONE_NODE)
    start_unit(Unit("qmgr@.service", "HQ", root))
    (date := root / "date").write_text(f'#!/bin/sh\nexec /bin/date --file {root}/today "$@"\n')
    date.chmod(0o755)
    with qmgr.connect(net.path, "HQ", wait=40) as hq:
        for day in ("2027-01-04", "2027-01-05", "2027-01-11"):
            hq.put("ORDERS", day.encode())
            (root / "today").write_text(day)
            assert Unit("qmgr-backup@.service", "HQ", root).run(path=str(root))[0] == 0
    backups = root / "var/backups/qmgr"
    assert sorted(str(path.relative_to(backups)) for path in backups.glob("*/*")) == ["Mon/HQ.backup", "Tue/HQ.backup"]
    assert "3 messages waiting" in net["HQ"].run_cli("verify", backups / "Mon").stdout


@needs_strace
def test_sandboxes_allow_system_calls_of_normal_operation(root, start_unit):
    pytest.importorskip("confluent_kafka")
    net = Network(root / "etc/qmgr", FULL_NETWORK)
    net.addresses["HQ"] = net.get_address("HQ").replace("127.0.0.1", "localhost")
    net.write(FULL_NETWORK)
    net.issue_certificates()
    (root / "srv/qmgr/office.py").write_text(HANDLERS)
    names = {"HQ": "qmgr@.service", SHOP: "qmgr@.service", "office": "qmgr-work@.service"}
    units = {instance: Unit(name, instance, root) for instance, name in names.items()}
    backup, traces = Unit("qmgr-backup@.service", "HQ", root), {}

    def build_trace_prefix(unit):
        traces[trace := root / f"trace{len(traces)}"] = unit
        return ["strace", "-D", "-f", "-o", str(trace)]

    processes = {
        name: start_unit(unit, prefix=build_trace_prefix(unit), stdout=subprocess.PIPE) for name, unit in units.items()
    }
    with qmgr.connect(net.path, "HQ", wait=90) as hq, qmgr.connect(net.path, SHOP, wait=90) as shop:
        token = json.loads(net["HQ"].run_cli("token", "create", "test", "--operate", "--json").stdout)["token"]
        url, headers = (
            f"http://{net.get_address('HTTP')}/v1/routes/order/till/erp",
            {"Authorization": f"Bearer {token}"},
        )
        httpx.put(url, headers=headers, timeout=60, trust_env=False).raise_for_status()
        wait_until(lambda: shop.call(GetStatus()).config_digest == hq.call(GetStatus()).config_digest)
        shop.publish("order", b"tea", source="till")
        assert processes["office"].stdout.readline() == "received tea\n"
        wait_until(lambda: hq.call(GetStatus()).parts[0].state == "retrying")
    assert units["HQ"].run("ExecReload", prefix=build_trace_prefix(units["HQ"]))[0] == 0
    assert backup.run(prefix=build_trace_prefix(backup))[0] == 0
    for process in reversed(processes.values()):
        process.terminate()
        assert process.wait(60) == 0

    observed_calls = set()
    for trace, unit in traces.items():
        text = read_finished_trace(trace)
        observed_calls |= (calls := set(re.findall(r"^\d+ +(\w+)\(", text, re.MULTILINE)))
        assert calls - unit.system_calls == set()
        assert set(re.findall(r" socket\((\w+)", text)) <= set(unit.get_words("RestrictAddressFamilies"))
        assert "PROT_WRITE|PROT_EXEC" not in text
        assert not re.search(r"mprotect\(.*PROT_EXEC", text)
        for path in find_written_paths(text):
            assert any(Path(path).resolve().is_relative_to(directory) for directory in unit.writable_paths), path
        for inaccessible_path in unit.get_words("InaccessiblePaths"):
            assert f'"{inaccessible_path.removeprefix("-")}' not in text
    assert {"fdatasync", "execve", "connect"} <= observed_calls
    assert any(".qmgr.toml." in path for trace in traces for path in find_written_paths(trace.read_text()))
    assert (root / "var/lib/qmgr" / SHOP / "pushed.toml").stat().st_mode & 0o044 == 0o044


def read_finished_trace(trace):
    pid = trace.read_text().split(maxsplit=1)[0]
    wait_until(lambda: re.search(rf"^{pid} +\+\+\+ exited", trace.read_text()[-1000:], re.MULTILINE))
    return trace.read_text()


def find_written_paths(trace):
    opened_paths = re.findall(r' openat\(\w+, "(.*?)", O_(?:WRONLY|RDWR)', trace)
    return opened_paths + re.findall(
        r' (?:mkdir|rename|unlink|chmod|chown|fchmod|fchown)(?:at2?)?\((?:\w+, )?"(.*?)"', trace
    )
