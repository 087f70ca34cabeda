"""The exceptions. An argument of the wrong type raises `TypeError`."""


class Error(RuntimeError):
    """A call has failed. The message names the PE and the cause."""


class InvalidError(Error, ValueError):
    """An argument or a setting is wrong. Nothing was done."""


class OutOfMemoryError(Error, MemoryError):
    """A heap cannot grow. It stays usable."""


class LimitError(Error):
    """Too many PEs, teams, contexts or blocks. Nothing was done."""


class UnavailableError(Error):
    """There is no GPU, or it lacks a feature that the call needs."""


class AbortedError(Error):
    """The job has ended because a PE failed."""


for _error in Error, *Error.__subclasses__():
    _error.__module__ = "symheap"
