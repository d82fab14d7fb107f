"""The results of a sweep and their rendering as a table."""

import msgspec

from benchmarks.report.results import format_value
from benchmarks.report.tables import render_table
from benchmarks.sweep.runner import GROWTH_LIMIT, SIZE_FACTOR, Row

_HEADERS = "Case", "Step", "Base size>", "ms>", f"ms at {SIZE_FACTOR}x>", "µs each>", "CPU µs each>", "Growth>", "Flag"


class SweepResults(msgspec.Struct):
    """The output format of `--json`. `left_out` and `failures` map a case name to the reason."""

    judged_by: str
    rows: list[Row] = []
    left_out: dict[str, str] = {}
    failures: dict[str, str] = {}

    def render_text(self) -> str:
        """Return the table of steps, followed by a summary and the skipped and failed cases."""
        flagged_count = sum(row.flagged for row in self.rows)
        lines = [
            render_table(_HEADERS, list(map(_format_cells, self.rows))),
            "",
            f"{flagged_count} of {len(self.rows)} steps took over {GROWTH_LIMIT}x the {self.judged_by} "
            f"at {SIZE_FACTOR}x the size.",
            *(f"Skipped {case}: {reason}" for case, reason in self.left_out.items()),
            *(f"FAILED {case}: {reason}" for case, reason in self.failures.items()),
        ]
        return "\n".join(lines)


def _format_cells(row: Row) -> list[str]:
    return [
        row.case,
        row.step,
        f"{row.sizes[0]:,} {row.unit}",
        *(format_value(seconds * 1e3) for seconds in row.seconds),
        *(format_value(large_seconds / row.sizes[1] * 1e6) for _, large_seconds in (row.seconds, row.cpu)),
        f"{row.growth:.1f}x",
        "STEEP" if row.flagged else "",
    ]
