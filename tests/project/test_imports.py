"""Check that the client and the listing commands import only the modules that they need."""

import subprocess
import sys

from tests.harness.files import ONE_NODE

HEAVY_LIBRARIES = {
    "trio",
    "lmdb",
    "rich",
    "cryptography",
    "tomlkit",
    "prometheus_client",
    "starlette",
    "confluent_kafka",
    "sqlalchemy",
}
DAEMON_MODULES = {"qmgr.daemon.lifecycle", "qmgr.broker", "qmgr.queues", "qmgr.store", "qmgr.tls"}


def get_loaded_modules(code, directory):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    result = subprocess.run([sys.executable, "-c", script], cwd=directory, capture_output=True, text=True, check=True)
    return set(result.stdout.split())


def test_client_and_listing_import_no_daemon_module_or_heavy_library(network):
    (hq,) = network(ONE_NODE).start("HQ")
    client_modules = get_loaded_modules(
        "import qmgr; qmgr.connect('qmgr.toml').put('ORDERS', b'x')", hq.network.directory
    )
    assert "qmgr.client" in client_modules
    assert not client_modules & (HEAVY_LIBRARIES | DAEMON_MODULES | {"click"})
    listing_modules = get_loaded_modules(
        "from qmgr.cli import cli; cli(['-c', 'qmgr.toml', 'channel', 'list'])", hq.network.directory
    )
    assert not listing_modules & (HEAVY_LIBRARIES | DAEMON_MODULES)
