"""The host's part of `symheap.cute`, under nvshmem4py's path."""

from symheap.cute import *  # noqa: F403
