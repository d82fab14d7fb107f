"""The main function of a bridge's process. It reads its assignment from standard input, and stops at end of file."""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, BinaryIO, Final, NoReturn, TypeVar

import msgspec

from qmgr.bridges.assignment import Assignment
from qmgr.bridges.context import BridgeContext, format_error
from qmgr.errors import QmgrError

C = TypeVar("C", bound=BridgeContext[Any])
#: Seconds from the end of input until SIGALRM ends the process, in case the daemon has exited and cannot kill it.
EXIT_TIMEOUT: Final = 12


def run_bridge_process(
    endpoint_type: Any, create_context: Callable[[Assignment[Any], BinaryIO], C], run_bridge: Callable[[C], None]
) -> NoReturn:
    """Call `run_bridge`, report the error that ends it, and exit.

    `endpoint_type` is the union of the family's source and destination. The text of a `QmgrError` is the reason as it
    is. Any other exception is a fault of the bridge, so its traceback is logged too.
    """
    # Redirect standard output to the node's log, so that the output of a user's code cannot corrupt the reports.
    report_stream = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    input_stream = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    line = input_stream.readline()
    if not line:
        sys.exit()
    context = create_context(msgspec.json.decode(line, type=Assignment[endpoint_type]), report_stream)
    # systemd signals every process of a unit, and the daemon then stops this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

    def stop_at_end_of_input() -> None:
        input_stream.read()
        context.stopping.set()
        signal.alarm(EXIT_TIMEOUT)

    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    # A batch has tens of thousands of acyclic objects, which the garbage collector would otherwise scan repeatedly.
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        os.chdir(context.assignment.config_directory)
        run_bridge(context)
    except QmgrError as error:
        context.report_failure(str(error))
    except Exception as error:
        traceback.print_exc()
        context.report_failure(f"its process failed ({format_error(error)})")
    # Skip interpreter shutdown, because a library's threads may still wait for an unreachable server.
    os._exit(0)
