"""The results of a benchmark run. The fields of these structs are the output format of `--json`."""

import os
import platform
import statistics
from datetime import date
from pathlib import Path

import msgspec

from benchmarks.errors import BenchmarkError


class Metric(msgspec.Struct, frozen=True):
    """A measured quantity, identified by `key`."""

    key: str
    title: str
    unit: str
    lower_is_better: bool = False


class Series(msgspec.Struct):
    """One system's values of one metric, with one value per run."""

    figure: Metric
    system: str
    values: list[float] = []
    messages: list[int] = []
    """The message count of each run."""
    seconds: list[float] = []
    """The timed duration of each run, or 0 where the workload has none."""

    @property
    def median(self) -> float:
        return statistics.median(self.values)


class SystemInfo(msgspec.Struct, frozen=True):
    """A system's version, whether it syncs before it confirms, and whether it is a peer rather than qmgr."""

    version: str
    syncs: bool
    peer: bool


class Verdict(msgspec.Struct, frozen=True):
    """The ratio of qmgr's median to a target's reference value, and whether it meets the target."""

    figure: Metric
    system: str
    value: float
    against: str
    reference: float
    ratio: float
    target: float
    met: bool
    disk_limit: float | None = None
    """The value, in the metric's unit, that meets the target whatever the ratio is."""


class Results(msgspec.Struct):
    """All measurements, verdicts and failures of a run."""

    machine: str
    systems: dict[str, SystemInfo] = {}
    series: list[Series] = []
    verdicts: list[Verdict] = []
    failures: list[str] = []

    def add_value(self, metric: Metric, system: str, value: float, messages: int, seconds: float = 0.0) -> None:
        """Append the `value` of one run, which transferred `messages` messages in `seconds`, to its series."""
        series = self.find_series(metric, system)
        if series is None:
            series = Series(metric, system)
            self.series.append(series)
        series.values.append(value)
        series.messages.append(messages)
        series.seconds.append(seconds)

    def find_series(self, metric: Metric, system: str) -> Series | None:
        """Return the series of `metric` for `system`, or None if it was not measured."""
        return next((series for series in self.series if series.figure == metric and series.system == system), None)

    def group_by_metric(self) -> dict[Metric, list[Series]]:
        """Return the series of each metric, sorted from best to worst."""
        groups: dict[Metric, list[Series]] = {series.figure: [] for series in self.series}
        for series in sorted(
            self.series, key=lambda series: series.median * (1 if series.figure.lower_is_better else -1)
        ):
            groups[series.figure].append(series)
        return groups

    def format_label(self, system: str) -> str:
        """Return the display name of `system`, which says if it does not sync."""
        system_info = self.systems.get(system)
        return f"{system} (no sync)" if system_info and not system_info.syncs else system

    def encode(self) -> str:
        """Return the results as indented JSON."""
        return msgspec.json.format(msgspec.json.encode(self).decode())


def read_results(file: Path) -> Results:
    """Read results saved with `--json`. Raises `BenchmarkError` if `file` has another format."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=Results)
    except msgspec.DecodeError as error:
        raise BenchmarkError(f"{file} is not the JSON of a benchmark run: {error}.") from None


def describe_machine() -> str:
    """Return one line with the hardware, the kernel and Python versions, and the date."""
    ram_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), {ram_gib:.0f} GiB, {platform.system()} {platform.release()}, "
        f"Python {platform.python_version()}, {date.today()}"
    )


def format_value(value: float) -> str:
    """Format `value` with at least three significant digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"
