"""Symmetric arrays of other libraries, which are imported only when one is made."""

from . import cupy, torch

__all__ = ["cupy", "torch"]
