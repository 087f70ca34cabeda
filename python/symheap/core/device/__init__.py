"""The device calls under nvshmem4py's paths. Importing this imports neither language."""

import sys

#: nvshmem4py divides each language's calls among these.
_SUBMODULES = "amo", "collective", "direct", "mem", "rma"


def _stand_for(name: str) -> None:
    """Makes the module `name` answer for each of its submodules."""
    module = sys.modules[name]
    for submodule in _SUBMODULES:
        sys.modules[f"{name}.{submodule}"] = vars(module)[submodule] = module
