"""The OpenAPI document is consistent, and matches what the server does."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from qmgr.api.tokens import Scope
from tests.protocols.http.fixtures import assert_success

SCHEMATHESIS = shutil.which("schemathesis", path=Path(sys.executable).parent)
SETTINGS = """
# A request may match its schema and still have an invalid receipt, or a header that is not JSON.
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "400", "403", "404", "409", "413", "422", "429"]

[parameters]
"query.wait" = 0
"path.queue" = "ORDERS"
"path.pattern" = "HQ.TO.SHOP1"
"path.system" = "web"
"path.class" = "stock"
"query.source" = "web"
"""


def test_every_reference_and_path_parameter_is_defined(server):
    response = server.reader.get("/openapi.json")
    document = assert_success(response)
    referenced_schemas = {fragment.partition('"')[0] for fragment in response.text.split("#/components/schemas/")[1:]}
    assert referenced_schemas == set(document["components"]["schemas"])
    for path, operations in document["paths"].items():
        for operation in operations.values():
            path_parameters = [item["name"] for item in operation["parameters"] if item["in"] == "path"]
            assert len(path_parameters) == path.count("{") and all(f"{{{name}}}" in path for name in path_parameters)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not SCHEMATHESIS, reason="schemathesis is not installed")
def test_schemathesis_finds_no_failure(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    token = server.create_token(Scope.OPERATE)
    command = [SCHEMATHESIS, "run", f"{server.url}/openapi.json", "-H", f"Authorization: Bearer {token}"]
    options = (
        "--checks all --phases coverage,fuzzing --max-examples 15 --seed 1 --suppress-health-check all --warnings off"
    )
    # Schemathesis would revoke its own token, whose name it reads from the responses.
    options += " --exclude-operation-id delete_tokens_name"
    result = subprocess.run([*command, *options.split()], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
