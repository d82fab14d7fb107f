"""Runs the Dockerfile's command as the StatefulSet describes it, in Linux namespaces and without a container engine.

The process is PID 1, has the pod's host name and user, and has no capabilities. Its root is read-only, and holds this
machine's Python and source in place of the image's. The network is shared, so a test assigns the ports.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import psutil
import yaml

ROOT = Path(__file__).parents[2]
NETWORK_FILE = ROOT / "conf/kubernetes/qmgr.toml"
MANIFESTS = list(yaml.safe_load_all((ROOT / "conf/kubernetes/head-office.yaml").read_text()))
STATEFUL_SET = MANIFESTS[0]
POD_SPEC = STATEFUL_SET["spec"]["template"]["spec"]
(CONTAINER,) = POD_SPEC["containers"]
POD_NAMES = [f"{STATEFUL_SET['metadata']['name']}-{index}" for index in range(STATEFUL_SET["spec"]["replicas"])]
MOUNT_PATHS = {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
_USER_ID = POD_SPEC["securityContext"]["runAsUser"]
_UNSHARE = ["unshare", "--map-root-user", "--mount", "--uts", "--pid"]
_BECOME_USER = ["unshare", f"--map-user={_USER_ID}", f"--map-group={_USER_ID}"]
_version_numbers = count()


def read_instructions(name):
    """Return the arguments of each instruction `name` in the Dockerfile."""
    return re.findall(f"(?m)^{name} (.*)$", (ROOT / "Dockerfile").read_text().replace("\\\n", ""))


def can_create_namespaces():
    script = "mount -t tmpfs tmpfs /tmp && mount -t proc proc /proc && hostname pod && command -v pivot_root setpriv"
    command = [*_UNSHARE, "--fork", "sh", "-c", f"PATH=$PATH:/usr/sbin; {script} && {shlex.join(_BECOME_USER)} true"]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


def write_projected_volume(directory, source_directories):
    """Replace the config volume's files as the kubelet does: it swaps the link `..data`, and deletes the old version.

    `source_directories` has the directory with the keys of each ConfigMap and Secret, by its name.
    """
    (projection,) = [volume["projected"] for volume in POD_SPEC["volumes"]]
    old_versions = list(directory.glob("..version*"))
    version = directory / f"..version{next(_version_numbers)}"
    for (source,) in map(dict.values, projection["sources"]):
        for item in source["items"]:
            if source.get("optional") and not (source_directories[source["name"]] / item["key"]).exists():
                continue
            (version / item["path"]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_directories[source["name"]] / item["key"], version / item["path"])
            (version / item["path"]).chmod(projection["defaultMode"])
    (directory / "..data_tmp").symlink_to(version.name)
    (directory / "..data_tmp").replace(directory / "..data")
    for path in version.iterdir():
        if not (directory / path.name).is_symlink():
            (directory / path.name).symlink_to(f"..data/{path.name}")
    for old_version in old_versions:
        shutil.rmtree(old_version)


def _list_image_paths():
    candidates = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", sys.prefix, sys.base_prefix, ROOT]
    paths = {Path(path) for path in (*candidates, *sys.path) if os.path.isabs(path) and os.path.exists(path)}
    return sorted(path for path in paths if not paths.intersection(path.parents))


class Pod:
    """The pod `name`, whose root, data volume and log are in `directory`."""

    def __init__(self, directory, name, config_directory):
        self.name = name
        self.log_path = directory / f"{name}.log"
        self.data_volume = directory / f"{name}-data"
        self.process = None
        self._root = directory / f"{name}-root"
        self._config_directory = config_directory
        self._root.mkdir()

    def launch(self):
        self.data_volume.mkdir(exist_ok=True)
        with self.log_path.open("ab") as log:
            command = self._build_command(json.loads(*read_instructions("CMD")))
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        return self

    def run_cli(self, *arguments):
        """Run `qmgr ARGUMENTS` with the pod's volumes and environment, as `kubectl exec` does. Returns its output."""
        result = subprocess.run(self._build_command(arguments), input="", capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get_init_process(self):
        (process,) = psutil.Process(self.process.pid).children()
        return process

    def kill(self):
        if self.process and self.process.poll() is None:
            children = psutil.Process(self.process.pid).children()
            for child in children or [self.process]:
                child.kill()
            self.process.wait()

    def _build_command(self, arguments):
        variables = dict(word.split("=", 1) for word in read_instructions("ENV")[0].split())
        variables["PATH"] = variables["PATH"].replace("/opt/qmgr", sys.prefix).replace("$PATH", "/usr/bin:/bin")
        variables |= {variable["name"]: variable["value"] for variable in CONTAINER["env"]}
        steps = [["mount", "-t", "tmpfs", "tmpfs", self._root], ["cd", self._root], ["mkdir", "proc", "dev", "old"]]
        mounts = [(path, path, "ro") for path in _list_image_paths()]
        mounts += [(self._config_directory, MOUNT_PATHS["config"], "ro"), (self.data_volume, MOUNT_PATHS["data"], "rw")]
        mounts += [(Path(device), device, "rw") for device in ("/dev/null", "/dev/urandom")]
        for source, target, mode in mounts:
            steps.append(
                ["mkdir", "-p", f".{target}"] if source.is_dir() else ["install", "-D", "/dev/null", f".{target}"]
            )
            steps.append(["mount", "--rbind", source, f".{target}"])
            if mode == "ro":
                steps.append(["mount", "-o", "remount,bind,ro", f".{target}"])
        steps += [
            ["mount", "-t", "proc", "proc", "proc"],
            ["hostname", self.name],
            ["pivot_root", ".", "old"],
            ["umount", "--lazy", "/old"],
            ["mount", "-o", "remount,bind,ro", "/"],
            ["cd", read_instructions("WORKDIR")[-1]],
            [
                *("exec", *_BECOME_USER, "setpriv", "--no-new-privs", "env", "-i"),
                *map("=".join, variables.items()),
                *json.loads(*read_instructions("ENTRYPOINT")),
                *arguments,
            ],
        ]
        script = "\n".join(["PATH=/usr/sbin:/usr/bin:/sbin:/bin", *(shlex.join(map(str, step)) for step in steps)])
        return [*_UNSHARE, "--kill-child", "sh", "-ec", script]
