"""Decides whether an instance of a highly available node replaces a store in which message content is damaged.

The snapshot and the log normally have an intact copy. If the damage precedes them, a reload cannot help, so it is not
repeated within `MIN_RELOAD_INTERVAL`. The node then treats the damage as any other node does.
"""

import time
from pathlib import Path
from typing import Final

MIN_RELOAD_INTERVAL: Final = 24 * 3600.0
#: An empty file in the data directory. Its modification time is that of the last reload.
_LAST_RELOAD_FILE: Final = "content-reloaded"


def claim_content_reload(directory: Path) -> bool:
    """Return whether the store in `directory` may be replaced now. If so, the caller must mark it as damaged."""
    path = directory / _LAST_RELOAD_FILE
    try:
        if path.exists() and abs(time.time() - path.stat().st_mtime) < MIN_RELOAD_INTERVAL:
            return False
        path.touch(0o600)
    except OSError:
        return False
    return True
