"""Check that tests/guarantees.md covers each guarantee of the manual, and cites only tests that exist."""

import re

from tests.harness.pages import ROOT

GUARANTEES = (ROOT / "docs/concepts/guarantees.md").read_text(encoding="utf-8")
FAULT_TABLES = (ROOT / "tests/guarantees.md").read_text(encoding="utf-8")
TEST_REFERENCE = re.compile(r"`([\w/]+\.py)::(test_\w+)`")
HEADING = re.compile(r"^## (.*)", re.MULTILINE)


def is_test_defined(relative_path, name):
    path = ROOT / "tests" / relative_path
    return path.exists() and re.search(rf"^(async )?def {name}\(", path.read_text(encoding="utf-8"), re.MULTILINE)


def test_every_cited_test_exists():
    assert [reference for reference in TEST_REFERENCE.findall(FAULT_TABLES) if not is_test_defined(*reference)] == []
    assert "test_" not in TEST_REFERENCE.sub("", FAULT_TABLES)


def test_every_fault_cites_a_test():
    faults = re.findall(r"^\| (?!Fault ).*", FAULT_TABLES, re.MULTILINE)
    assert faults
    assert [fault for fault in faults if not TEST_REFERENCE.search(fault)] == []


def test_every_guarantee_has_a_fault_table():
    assert HEADING.findall(FAULT_TABLES) == HEADING.findall(GUARANTEES)
