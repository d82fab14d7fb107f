import json
from dataclasses import dataclass
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from qmgr import config
from qmgr.cli.mqsc import mqsc

SAMPLES = Path(__file__).parents[3] / "shared" / "mqsc"


@dataclass
class MqscRunner:
    """A network file, and `qmgr mqsc` run on it in this process."""

    path: Path

    def invoke(self, script, *options, node="HQ"):
        root = click.Group(commands=[mqsc], params=[click.Option(["--config"]), click.Option(["--node"])])
        arguments = ["--config", str(self.path), "--node", node, "mqsc", *options]
        return CliRunner().invoke(root, arguments, input=script, catch_exceptions=False)

    def run(self, script, *options, node="HQ"):
        """Run `script`, and return the result of each command."""
        return json.loads(self.invoke(script, "--json", *options, node=node).stdout)["commands"]

    def apply(self, script, *options, node="HQ"):
        """Run `script`, assert that no command fails, and return the resulting network."""
        assert [command for command in self.run(script, *options, node=node) if command["status"] == "failed"] == []
        return config.load_network(self.path)


@pytest.fixture
def create_runner():
    return MqscRunner


@pytest.fixture
def runner(tmp_path):
    path = tmp_path / "qmgr.toml"
    path.write_text(
        '# Ours\n[nodes.HQ]\naddress = "hq:1414"  # public\n\n# The shop\n[nodes.SHOP]\n\n[systems.erp]\nnode = "HQ"\n'
    )
    return MqscRunner(path)


@pytest.fixture
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("IBM's sample scripts are not at ../shared/mqsc")
    return SAMPLES
