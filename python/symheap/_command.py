"""The commands that pip installs. Each one executes the package's binary under its own name."""

import os
import signal
import sys
from typing import NoReturn

from ._prefix import PREFIX


def main() -> NoReturn:
    # Python ignores these signals, and the binary would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / "symheap", sys.argv)
