"""Renders results as Markdown tables, padded to be readable in a terminal."""

from collections.abc import Iterator, Sequence

from benchmarks.report.results import Metric, Results, format_value


def render_tables(results: Results) -> str:
    """Return the machine description, the measurements, the verdicts and the failures as Markdown."""
    versions = ", ".join(f"{name} {info.version}" for name, info in results.systems.items() if "+" not in name)
    sections = [f"{results.machine}\n{versions}".strip()]
    if results.series:
        sections.append(
            render_table(
                ("Metric", "System", "Median>", "Range>", "Runs>", "Messages>", "Shortest run, s>"),
                list(_iter_metric_rows(results)),
            )
        )
    if results.verdicts:
        headers = (
            "Metric",
            "System",
            "Median>",
            "Against",
            "Reference>",
            "Ratio>",
            "Target>",
            "Or the disk's limit>",
            "Result",
        )
        sections.append(render_table(headers, list(_iter_verdict_rows(results))))
    return "\n\n".join(sections + results.failures)


def render_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table. A header that ends in `>` right-aligns its column."""
    names = [header.removesuffix(">") for header in headers]
    alignments = [header.endswith(">") for header in headers]
    widths = [max(map(len, column)) for column in zip(names, *rows, strict=True)]
    separator = [
        "-" * (width - 1) + (":" if align_right else "-") for width, align_right in zip(widths, alignments, strict=True)
    ]

    def format_row(cells: Sequence[str]) -> str:
        padded_cells = (
            f"{cell:{'>' if align_right else '<'}{width}}"
            for cell, width, align_right in zip(cells, widths, alignments, strict=True)
        )
        return f"| {' | '.join(padded_cells)} |"

    return "\n".join(map(format_row, (names, separator, *rows)))


def format_heading(metric: Metric) -> str:
    """Return the metric's title and unit, prefixed with its workload if that is a numbered one."""
    workload = metric.key.partition(".")[0]
    return f"{workload + ' ' if workload.startswith('W') else ''}{metric.title} ({metric.unit})"


def _iter_metric_rows(results: Results) -> Iterator[Sequence[str]]:
    for metric, group in results.group_by_metric().items():
        for series in group:
            yield (
                format_heading(metric) if series is group[0] else "",
                results.format_label(series.system),
                format_value(series.median),
                f"{format_value(min(series.values))} to {format_value(max(series.values))}",
                str(len(series.values)),
                f"{series.messages[-1]:,}",
                f"{min(series.seconds):.1f}" if any(series.seconds) else "",
            )


def _iter_verdict_rows(results: Results) -> Iterator[Sequence[str]]:
    for verdict in results.verdicts:
        yield (
            format_heading(verdict.figure),
            verdict.system,
            format_value(verdict.value),
            verdict.against,
            format_value(verdict.reference),
            f"{verdict.ratio:.2f}x",
            f"{'<=' if verdict.figure.lower_is_better else '>='} {verdict.target:g}x",
            format_value(verdict.disk_limit) if verdict.disk_limit else "",
            "met" if verdict.met else "MISSED",
        )
