"""Runs one node of a network, and its clients, from the code of release 0.1.0."""

import inspect
import json
import os
import subprocess
import sys


class MixedVersionFleet:
    """Runs the node OLD, and its clients, from `release_directory` until `upgrade` is called."""

    def __init__(self, network, release_directory):
        self.network = network
        self._is_upgraded = False
        python_path = f"{release_directory}{os.pathsep}{release_directory / 'channels'}"
        self._release_options = {"cwd": release_directory, "env": os.environ | {"PYTHONPATH": python_path}}

    def start(self, *names):
        nodes = [self.network[name].launch(**(self._release_options if name == "OLD" else {})) for name in names]
        for node in nodes:
            node.wait_until_up()

    def upgrade(self):
        self.network["OLD"].kill()
        self.network["OLD"].start()
        self._is_upgraded = True

    def call(self, name, function, *arguments):
        if name != "OLD" or self._is_upgraded:
            return function(self.network[name].client, *arguments)
        return self.call_with_released_client(name, function, *arguments)

    def call_with_released_client(self, name, function, *arguments):
        program = (
            f"import hashlib, json, random, qmgr\n{inspect.getsource(function)}\n"
            f"assert qmgr.__file__.startswith({str(self._release_options['cwd'])!r})\n"
            f"with qmgr.connect({str(self.network.path)!r}, {name!r}) as client:\n"
            f"    print(json.dumps({function.__name__}(client, *{arguments!r})))"
        )
        process = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, **self._release_options
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)
