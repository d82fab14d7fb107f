"""Renders results as SVG, with one bar chart for each metric that was also measured for a peer."""

from collections.abc import Iterator
from html import escape

from benchmarks.errors import BenchmarkError
from benchmarks.report.results import Metric, Results, Series, format_value
from benchmarks.report.tables import format_heading
from benchmarks.workloads import metrics

_COLUMNS = 2
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT = 470, 180, 215, 20
_TOP_MARGIN, _MARGIN = 48, 16
_QMGR_COLOR, _SYNC_COLOR, _NO_SYNC_COLOR = "#1f6feb", "#6e7781", "#c9d1d9"


def render_chart(results: Results) -> str:
    """Return the SVG document for `results`. Raises `BenchmarkError` if they include no peer."""
    # The trickle's rate is an input of that workload, not a result to compare.
    panels = {
        metric: [series for series in group if "+" not in series.system]
        for metric, group in results.group_by_metric().items()
        if any(series.system in results.systems and results.systems[series.system].peer for series in group)
        and metric != metrics.TRICKLE_RATE
    }
    if not panels:
        raise BenchmarkError("These results have no peer, so there is nothing to compare in a chart.")
    panel_height = (max(map(len, panels.values())) + 2) * _ROW_HEIGHT
    width, height = (
        _COLUMNS * _PANEL_WIDTH + _MARGIN,
        _TOP_MARGIN + -(-len(panels) // _COLUMNS) * panel_height + _MARGIN,
    )
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img" '
        'font-family="sans-serif" font-size="12" fill="#24292f">',
        "<title>qmgr and its peers</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="{_MARGIN}" y="22">Bars are medians, lines are ranges. '
        "Pale bars are systems that confirm before they sync to disk.</text>",
        f'<text x="{_MARGIN}" y="{height - 12}" fill="{_SYNC_COLOR}">{escape(results.machine)}</text>',
    ]
    for index, (metric, group) in enumerate(panels.items()):
        row, column = divmod(index, _COLUMNS)
        lines.append(f'<g transform="translate({_MARGIN + column * _PANEL_WIDTH} {_TOP_MARGIN + row * panel_height})">')
        lines += [*_render_panel(results, metric, group), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _render_panel(results: Results, metric: Metric, group: list[Series]) -> Iterator[str]:
    note = ", lower is better" if metric.lower_is_better else ""
    yield f'<text y="10" font-weight="bold">{escape(format_heading(metric))}{note}</text>'
    scale = _BAR_WIDTH / max(max(series.values) for series in group)
    for index, series in enumerate(group, 1):
        system_info, y = results.systems[series.system], index * _ROW_HEIGHT
        color = _QMGR_COLOR if not system_info.peer else _SYNC_COLOR if system_info.syncs else _NO_SYNC_COLOR
        min_x, max_x = _LABEL_WIDTH + min(series.values) * scale, _LABEL_WIDTH + max(series.values) * scale
        label = escape(results.format_label(series.system))
        yield f'<text x="{_LABEL_WIDTH - 8}" y="{y + 11}" text-anchor="end">{label}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{y}" width="{series.median * scale:.1f}" height="14" fill="{color}"/>'
        yield f'<path d="M{min_x:.1f} {y + 7}H{max_x:.1f}" stroke="#24292f"/>'
        yield f'<text x="{max_x + 5:.1f}" y="{y + 11}">{format_value(series.median)}</text>'
