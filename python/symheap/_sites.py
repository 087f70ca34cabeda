"""Finds the line of the program that has made a call, for reports of hangs and mismatches."""

import contextlib
import os
import sys
import threading
from types import FrameType

#: A file and a line.
Site = tuple[str, int]

_libraries: tuple[str, ...] = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
_thread = threading.local()


def skip_library(file: str) -> None:
    """Counts the package whose `__init__.py` is `file` as a library, and not as the program."""
    global _libraries
    _libraries += (os.path.dirname(file) + os.sep,)


def act_for(site: Site | None) -> None:
    """Makes `site` the origin of this thread's later calls."""
    _thread.site = site


def caller() -> Site:
    """The innermost line outside the libraries, or the outermost line if all are inside."""
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_libraries) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def describe(site: Site | None = None) -> str:
    """The `file:line` of `site`, or else of this thread's call."""
    file, line = site or getattr(_thread, "site", None) or caller()
    return f"{file}:{line}"
