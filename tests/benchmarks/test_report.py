"""Tests of target evaluation, tables and charts."""

from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks.cli import benchmarks
from benchmarks.errors import BenchmarkError
from benchmarks.report.chart import render_chart
from benchmarks.report.results import Results, SystemInfo, read_results
from benchmarks.report.targets import evaluate_targets
from benchmarks.workloads import metrics

SYSTEMS = {
    "qmgr": SystemInfo("1", syncs=True, peer=False),
    "qmgr+tls": SystemInfo("1", syncs=True, peer=False),
    "slow": SystemInfo("1", syncs=True, peer=True),
    "fast": SystemInfo("1", syncs=True, peer=True),
    "<unsynced>": SystemInfo("1", syncs=False, peer=True),
}


def create_results(samples):
    results = Results("a machine", SYSTEMS)
    for (metric, system), values in samples.items():
        for value in values:
            results.add_value(metric, system, value, 1000, 5.5)
    results.verdicts = evaluate_targets(results)
    return results


def summarize_verdicts(results):
    return {(verdict.system, verdict.against): (round(verdict.ratio, 2), verdict.met) for verdict in results.verdicts}


@pytest.fixture
def stream_results():
    return create_results(
        {
            (metrics.STREAM, "qmgr"): [60_000, 1, 90_000],
            (metrics.STREAM, "qmgr+tls"): [45_000],
            (metrics.STREAM, "slow"): [2_000],
            (metrics.STREAM, "fast"): [10_000],
            (metrics.STREAM, "<unsynced>"): [40_000],
        }
    )


def test_median_is_compared_with_fastest_sync_and_no_sync_peers(stream_results):
    assert summarize_verdicts(stream_results) == {
        ("qmgr", "fast"): (6.0, False),
        ("qmgr", "<unsynced> (no sync)"): (1.5, False),
        ("qmgr+tls", "plain W1"): (0.75, True),
    }


@pytest.mark.parametrize(("latency", "expected"), [(1.6, (0.8, True)), (1.8, (0.9, False))])
def test_latency_is_compared_with_lowest_sync_peer(latency, expected):
    results = create_results(
        {
            (metrics.LATENCY_P99, "qmgr"): [latency],
            (metrics.LATENCY_P99, "slow"): [5.0],
            (metrics.LATENCY_P99, "fast"): [2.0],
            (metrics.LATENCY_P99, "<unsynced>"): [0.5],
        }
    )
    assert summarize_verdicts(results) == {("qmgr", "fast"): expected}


@pytest.mark.parametrize(
    ("metric", "disk_limit"), [(metrics.STREAM, 170 * 1024), (metrics.DRAIN, 340 * 1024), (metrics.LARGE, 170)]
)
@pytest.mark.parametrize(("share", "expected_met"), [(0.99, False), (1.01, True)])
def test_disk_limit_meets_target_despite_low_ratio(metric, disk_limit, share, expected_met):
    value = disk_limit * share
    (verdict,) = create_results(
        {(metric, "qmgr"): [value], (metric, "fast"): [value], (metrics.DISK_APPEND, "disk"): [400]}
    ).verdicts
    assert (verdict.ratio, verdict.disk_limit, verdict.met) == (1, pytest.approx(disk_limit), expected_met)


def test_disk_limit_does_not_apply_to_mixed_stream():
    (verdict,) = create_results(
        {
            (metrics.MIXED_STREAM, "qmgr"): [40_000],
            (metrics.MIXED_STREAM, "fast"): [10_000],
            (metrics.DISK_APPEND, "disk"): [1],
        }
    ).verdicts
    assert (verdict.disk_limit, verdict.met) == (None, False)


def test_target_without_baseline_has_no_verdict():
    assert create_results({(metrics.LARGE, "qmgr"): [500.0]}).verdicts == []


def test_saved_results_render_as_tables_and_chart(stream_results, tmp_path):
    file = tmp_path / "run.json"
    file.write_text(stream_results.encode())
    assert read_results(file) == stream_results

    tables = CliRunner().invoke(benchmarks, ["show", str(file)]).output
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in tables.splitlines()]
    assert ["qmgr", "60,000", "1.00 to 90,000", "3", "1,000", "5.5"] in rows
    assert ["qmgr", "60,000", "<unsynced> (no sync)", "40,000", "1.50x", ">= 4x", "", "MISSED"] in rows

    chart = ElementTree.fromstring(CliRunner().invoke(benchmarks, ["chart", str(file)]).output)
    assert {"<unsynced> (no sync)", "60,000"} <= set(chart.itertext())
    widths = [float(bar.get("width")) for bar in chart.findall("{*}g/{*}rect")]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 4 / 6, 1 / 6, 2 / 60], abs=0.001)


def test_chart_requires_peer():
    with pytest.raises(BenchmarkError, match="no peer"):
        render_chart(create_results({(metrics.STREAM, "qmgr"): [1.0]}))


def test_read_results_error_names_invalid_file(tmp_path):
    (file := tmp_path / "other.json").write_text("[]")
    with pytest.raises(BenchmarkError, match=r"other\.json is not the JSON of a benchmark run"):
        read_results(file)
