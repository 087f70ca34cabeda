"""Builds the wheel: maturin's, with the command, the C library and the headers inside the package.

The setting `prefix=DIR` takes those from a folder that `cargo xtask install` has filled.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, get_requires_for_build_sdist, get_requires_for_build_wheel

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

INSIDE = Path(__file__).parent / "symheap" / "prefix"


def carry(installed: Path) -> None:
    shutil.rmtree(INSIDE, ignore_errors=True)
    shutil.copytree(installed, INSIDE, symlinks=True, ignore=shutil.ignore_patterns("libsymheap.a"))
    subprocess.run(["strip", INSIDE / "bin/symheap", INSIDE / "lib/libsymheap.so.0"], check=True)
    # A wheel can hold no links. Linkers follow a script as well, and pip makes the commands.
    for link in [path for path in INSIDE.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        if link.suffix == ".so":
            link.write_text(f"INPUT({target})\n")


def prepare(settings: dict[str, Any] | None) -> None:
    if settings and "prefix" in settings:
        return carry(Path(settings["prefix"]))
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cargo", "xtask", "install", "--prefix", folder], check=True)
        carry(Path(folder))


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    prepare(config_settings)
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    prepare(config_settings)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
