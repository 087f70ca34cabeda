"""The folder with the command, the C library, the headers and the device code."""

from pathlib import Path

PREFIX = Path(__file__).parent / "prefix"


def get_prefix() -> str:
    """The folder whose `include` and `lib` a C or C++ extension is built with."""
    return str(PREFIX)
