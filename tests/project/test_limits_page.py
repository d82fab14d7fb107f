"""Check docs/reference/limits.md against the constants that its HTML comments name."""

import pkgutil
import re

import pytest

from qmgr.api import limits
from qmgr.protocols.http import limits as http_limits
from qmgr.server.client_quotas import Resource, create_quotas
from tests.harness.pages import ROOT

PAGE = (ROOT / "docs/reference/limits.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\|[^|]+\| ([\d,]+) ?(\w*) \|[^|]+ <!-- ([\w.]+) --> \|$", PAGE, re.MULTILINE)
UNITS = {"": 1, "bytes": 1, "s": 1, "days": 86400, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
#: These thresholds select how a body is transferred, and reject no input.
TRANSFER_THRESHOLDS = {"qmgr.api.limits.MAX_BATCHED", "qmgr.api.limits.MAX_INLINE"}


def test_documented_limits_match_constants():
    documented_limits = {name: int(number.replace(",", "")) * UNITS[unit] for number, unit, name in ROWS}
    assert documented_limits == {
        name: pkgutil.resolve_name(name) for name in re.findall(r"<!-- (qmgr[\w.]+) -->", PAGE)
    }


@pytest.mark.parametrize("module", [limits, http_limits])
def test_every_limit_is_documented(module):
    defined_names = {f"{module.__name__}.{name}" for name in vars(module) if name.startswith("MAX_")}
    assert defined_names - TRANSFER_THRESHOLDS - {name for _, _, name in ROWS} == set()


@pytest.mark.parametrize("resource", Resource)
def test_documented_client_quota_matches_one_tokens_share(resource):
    cells = re.search(
        rf"^\| {resource}[^|]*\| ([\d,]+) ?(\w*) \| ([\d,]+)", PAGE.partition("## Quotas")[2], re.MULTILINE
    )
    capacity, share = (int(number.replace(",", "")) * UNITS[cells[2]] for number in (cells[1], cells[3]))
    quota = create_quotas()[resource]
    assert quota.capacity == capacity
    assert quota.try_acquire("a token", share) and not quota.try_acquire("a token", UNITS[cells[2]])
