"""The commands that pip installs. Each becomes the program in the package, under its own name."""

import os
import signal
import sys
from typing import NoReturn

from ._prefix import PREFIX


def main() -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / "symheap", sys.argv)
