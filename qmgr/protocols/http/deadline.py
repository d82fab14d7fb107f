"""The request header `Qmgr-Deadline`, which keeps a delayed request from running after its client has given up."""

import math
from typing import Final

from qmgr.errors import BadRequest, TimedOut

DEADLINE_HEADER: Final = b"qmgr-deadline"


def check_deadline(header: bytes, now: float, node: str) -> None:
    """Raise `TimedOut` if the Unix time in `header` is before `now`, and `BadRequest` if it is not a number."""
    try:
        deadline = float(header)
    except ValueError:
        deadline = math.nan
    if not math.isfinite(deadline):
        raise BadRequest("The header Qmgr-Deadline must be a Unix time in seconds, such as 1800000000.5.")
    if now > deadline:
        raise TimedOut(f"The request reached {node} after its deadline, and was not run.")
