"""The callback through which a long operation reports its progress."""

from collections.abc import Callable

#: Receives the name of the stage, the number of completed units, and the total number if that is known.
Progress = Callable[[str, int, int | None], None]


def ignore_progress(stage: str, completed_count: int, total_count: int | None) -> None:
    """Discard a progress report. This is the default `Progress`."""
