"""The table of device calls, from which Triton, Numba and CuTe DSL generate their functions."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .kernel import Compiler, Kernel

Body = TypeVar("Body", bound=Callable[..., Any])
SCOPES = "", "_warp", "_block"


@dataclass(frozen=True)
class Call:
    name: str
    #: Emits the call. It takes a `Kernel`, and then the call's own arguments.
    body: Callable[..., Any]
    scope: int
    is_collective: bool

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        parameters = [*inspect.signature(self.body).parameters.values()][1:]
        return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The arguments that were given, by name."""
        try:
            return self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"symheap: {self.name}: {error}") from None

    def kernel(self, compiler: Compiler) -> Kernel:
        return Kernel(compiler, self.name.removesuffix(SCOPES[self.scope]), self.scope)

    def emit(self, compiler: Compiler, arguments: dict[str, Any]) -> Any:
        return self.body(self.kernel(compiler), **arguments)

    def label(self, function: Any, module: str) -> Any:
        """Gives `function` this call's name and description."""
        function.__name__ = function.__qualname__ = self.name
        group = ["", " The warp calls this together.", " The block calls this together."]
        function.__module__, function.__doc__ = module, f"{self.body.__doc__}{group[self.scope]}"
        return function


CALLS: dict[str, Call] = {}


def call(*names: str, scoped: bool = False, is_collective: bool = False) -> Callable[[Body], Body]:
    """Registers the thread form of each call, and if `scoped` its warp and block forms."""

    def add(body: Body) -> Body:
        for name in names or [body.__name__]:
            for scope, suffix in enumerate(SCOPES if scoped else SCOPES[:1]):
                CALLS[name + suffix] = Call(name + suffix, body, scope, is_collective)
        return body

    return add
