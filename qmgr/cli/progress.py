"""Progress bars on stderr. They appear only on a terminal, and only for long operations."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Final, Literal, Self

from qmgr.cli.output import escape_text

if TYPE_CHECKING:
    import rich.progress

#: An operation that ends within this many seconds shows no bar, and does not import rich.
DISPLAY_DELAY: Final = 0.3
_STAGES_IN_BYTES: Final = ("Copying", "Reading", "Sealing")


class Progress:
    """A context manager that shows a progress bar, which is indeterminate if `total` is None."""

    def __init__(
        self, title: str, total: int | None = None, unit: Literal["bytes", "count"] = "count", *, hidden: bool = False
    ) -> None:
        self._title = title
        self._unit = unit
        self._total = total
        self._completed_amount = 0
        #: Whether the bar has appeared.
        self.is_visible = False
        self._finished_event = threading.Event()
        self._thread = (
            None
            if hidden or not sys.stderr.isatty()
            else threading.Thread(target=self._render_until_finished, daemon=True)
        )

    def __enter__(self) -> Self:
        if self._thread:
            self._thread.start()
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finished_event.set()
        if self._thread:
            self._thread.join()

    def set_title(self, title: str) -> None:
        """Replace the bar's title."""
        self._title = title

    def advance(self, amount: int = 1) -> None:
        """Add `amount` to the completed amount."""
        self._completed_amount += amount

    def update(self, completed_amount: int, total: int | None = None) -> None:
        """Set the completed amount, and the total if it is given."""
        self._completed_amount, self._total = completed_amount, total or self._total

    def _render_until_finished(self) -> None:
        if self._finished_event.wait(DISPLAY_DELAY):
            return
        self.is_visible = True
        with self._create_bar() as bar:
            task = bar.add_task(escape_text(self._title), total=self._total, count="")
            while True:
                bar.update(
                    task,
                    description=escape_text(self._title),
                    completed=self._completed_amount,
                    total=self._total,
                    count=self._format_counts(),
                    refresh=True,
                )
                if self._finished_event.wait(0.1):
                    return

    def _format_counts(self) -> str:
        return " of ".join(f"{number:,}" for number in (self._completed_amount, self._total) if number)

    def _create_bar(self) -> "rich.progress.Progress":
        from rich import console, progress

        amount = progress.DownloadColumn(True) if self._unit == "bytes" else progress.TextColumn("{task.fields[count]}")
        return progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            amount,
            progress.TimeRemainingColumn() if self._total else progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )


@contextmanager
def show_stages() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield a callback for a stage's name, amount done and total. It shows a bar for each stage in turn."""
    with ExitStack() as open_bar:
        current_stage: tuple[str, Progress] | None = None

        def report_progress(stage: str, completed: int, total: int | None) -> None:
            nonlocal current_stage
            if current_stage is None or current_stage[0] != stage:
                open_bar.close()
                unit: Final = "bytes" if stage in _STAGES_IN_BYTES else "count"
                current_stage = stage, open_bar.enter_context(Progress(stage, total, unit))
            current_stage[1].update(completed, total)
            if completed == total:
                open_bar.close()

        yield report_progress
