"""Check the generated pages of docs/reference/ against their generator."""

import shutil
import subprocess
import sys

import pytest

from qmgr.config import nodes
from scripts import reference
from tests.harness.pages import ROOT, read_blocks


def test_committed_reference_matches_generated_pages():
    pages = reference.render_pages()
    marker = "<!-- Written by `python -m scripts.reference`"
    generated_paths = {
        path for path in reference.OUTPUT_DIRECTORY.iterdir() if path.read_text(encoding="utf-8").startswith(marker)
    }
    assert generated_paths == set(pages)
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "Run: python -m scripts.reference"


@pytest.mark.slow
def test_documented_command_writes_reference(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    output_directory = tmp_path / "docs/reference"
    output_directory.mkdir(parents=True)
    (command,) = (block.text.split() for block in read_blocks("CONTRIBUTING.md") if block.language == "sh")
    subprocess.run([sys.executable, *command[1:]], cwd=tmp_path, check=True)
    written_pages = {path.name: path.read_text(encoding="utf-8") for path in output_directory.iterdir()}
    assert written_pages == {path.name: text for path, text in reference.render_pages().items()}


def test_setting_without_description_is_rejected(monkeypatch):
    monkeypatch.setitem(nodes.SETTING_FIELDS, "colour", str)
    with pytest.raises(LookupError, match="colour"):
        reference.render_pages()
