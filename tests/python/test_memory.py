"""Which PEs have an array, and what happens to its memory."""

from jobs import job


def test_memory() -> None:
    job(2, "memory", SYMHEAP_DEVICE="none").succeeded().said_times(2, "is done")
