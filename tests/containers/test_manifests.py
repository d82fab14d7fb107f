"""The Dockerfile, the Kubernetes manifests and their network file are valid, and agree with each other."""

import tomllib
from copy import deepcopy
from pathlib import Path

import pytest

from qmgr import config
from qmgr.config.units import split_address
from tests.containers.pods import (
    CONTAINER,
    MANIFESTS,
    MOUNT_PATHS,
    NETWORK_FILE,
    POD_NAMES,
    POD_SPEC,
    ROOT,
    STATEFUL_SET,
    read_instructions,
)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_manifests_match_the_strict_schema_of_kubernetes(version):
    from kubernetes_validate import ValidationError, validate

    assert [validate(manifest, version, strict=True) for manifest in MANIFESTS] == [version] * 3
    misspelled_manifest = deepcopy(STATEFUL_SET)
    misspelled_manifest["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(ValidationError, match="readynessProbe"):
        validate(misspelled_manifest, version, strict=True)


def test_network_file_names_the_pods_and_uses_their_ports_and_volumes():
    network = config.parse_network(NETWORK_FILE.read_text(), Path(MOUNT_PATHS["config"], "qmgr.toml"))
    hq = network.nodes["HQ"]
    assert (config.list_warnings(network), list(hq.ha.instances)) == ([], POD_NAMES)
    ports = {port["name"]: ("0.0.0.0", port["containerPort"]) for port in CONTAINER["ports"]}
    listeners = {"channels": hq.listen, "clients": hq.client_listen, "https": hq.http}
    assert {name: split_address(address) for name, address in listeners.items()} == ports
    assert read_instructions("EXPOSE") == [" ".join(str(port) for _, port in ports.values())]
    assert [str(hq.data.parent)] == [MOUNT_PATHS["data"]] == read_instructions("VOLUME")
    assert read_instructions("USER") == ["{runAsUser}:{runAsGroup}".format_map(POD_SPEC["securityContext"])]


def test_services_select_the_pods_and_name_their_ports():
    labels = STATEFUL_SET["spec"]["template"]["metadata"]["labels"]
    services = {manifest["metadata"]["name"]: manifest["spec"] for manifest in MANIFESTS[1:]}
    assert services[STATEFUL_SET["spec"]["serviceName"]]["clusterIP"] == "None"
    assert STATEFUL_SET["spec"]["selector"]["matchLabels"] == labels
    assert [service["selector"] for service in services.values()] == [labels] * 2
    assert [(port["targetPort"], port["port"]) for service in services.values() for port in service["ports"]] == [
        (port["name"], port["containerPort"]) for port in CONTAINER["ports"]
    ]


def test_image_is_built_from_the_files_of_the_package_and_no_others():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    expected = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    expected |= {package.partition("/")[0] for package in packages}
    copy_arguments = [line.split() for line in read_instructions("COPY") if not line.startswith("--from")]
    assert {source for arguments in copy_arguments for source in arguments[:-1]} == expected
    assert {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] == "!"} == expected
    extras = read_instructions("ARG")[-1].removeprefix("EXTRAS=").split(",")
    assert set(extras) <= set(project["project"]["optional-dependencies"])
