"""Turning a case into a kernel of Numba or of CuTe DSL, and checking its results."""

import importlib.util
import tempfile
import textwrap
from pathlib import Path

import numpy as np

import symheap

CONSTANTS = {"WORLD": symheap.Teams.TEAM_WORLD} | {
    member.name: member for member in [*symheap.ComparisonType, *symheap.SignalOp]
}
FOLDER = tempfile.TemporaryDirectory()


def load(case, head, tail=""):
    """CuTe DSL reads a kernel's source, so it is written to a file."""
    names = ", ".join(case.arrays(0, 2, 0))
    start = "me, pes = s.my_pe(), s.n_pes()\nafter = (me + 1) % pes\n"
    body = textwrap.indent(start + textwrap.dedent(case.body), "    ")
    text = f"{head}\ndef {case.name}({names}):\n{body}\n{tail.format(names=names, case=case)}"
    handle, path = tempfile.mkstemp(".py", case.name, FOLDER.name)
    with open(handle, "w") as file:
        file.write(text)
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(CONSTANTS)
    spec.loader.exec_module(module)
    return module


class Numba:
    def __init__(self, case):
        module = load(case, "import symheap.core.device.numba as s")
        self.function, self.threads = getattr(module, case.name), case.threads

    def cubin(self, values):
        """Compiles with link-time optimisation, as Numba does for a launch."""
        from cuda.core import Linker, LinkerOptions, ObjectCode
        from numba import cuda
        from numba.cuda.typing.typeof import typeof

        kinds, form = tuple(map(typeof, values)), {"device": False, "abi": "numba", "cc": (9, 0)}
        code, _ = cuda.compile(self.function, kinds, output="ltoir", **form)
        options = LinkerOptions(arch="sm_90", link_time_optimization=True)
        return Linker(ObjectCode.from_ltoir(code), options=options).link("cubin").code

    def load(self, arrays):
        """Returns a function that launches the kernel on arrays of those types."""
        from numba import cuda

        return cuda.jit(self.function).specialize(*arrays)[1, self.threads]


class Cute:
    def __init__(self, case):
        head = "import symheap.core.device.cute as s\nfrom cutlass import cute\n@cute.kernel"
        launch = "{case.name}({names}).launch(grid=(1, 1, 1), block=({case.threads}, 1, 1))"
        self.function = load(
            case, head, f"@cute.jit\ndef launch({{names}}):\n    {launch}\n"
        ).launch

    def cubin(self, values):
        from cutlass import cute

        from symheap.cute._calls import TYPES

        # Dynamic sizes keep the checks of lengths in the code.
        fake, size = cute.runtime.make_fake_compact_tensor, cute.sym_int
        tensors = [fake(TYPES[v.dtype.name], tuple(size() for _ in v.shape)) for v in values]
        options = f"--gpu-arch sm_90a --keep-cubin --dump-dir {FOLDER.name}"
        return cute.compile(self.function, *tensors, options=options).__cubin__

    def load(self, arrays):
        from cutlass.cute.runtime import from_dlpack

        import symheap.cute

        tensors = map(from_dlpack, arrays)
        compiled, library = symheap.cute.cute_compile_helper(self.function, *tensors)
        # Neither call unloads the kernel.
        symheap.cute.library_finalize(library)
        symheap.cute.cleanup_cute()
        return lambda *arrays: compiled(*map(from_dlpack, arrays))


LANGUAGES = {"numba": Numba, "cute": Cute}


def handles():
    """A team of all PEs in reverse order, and its context."""
    pes = symheap.n_pes()
    team = symheap.team_split_strided(symheap.Teams.TEAM_WORLD, pes - 1, -1, pes)
    return np.array([team, symheap.team_create_ctx(team)])


def check(case, kernel, handles):
    launch, me = None, symheap.my_pe()
    for round in 0, 1:
        arrays = case.arrays(me, symheap.n_pes(), round)
        if "handles" in arrays:
            arrays["handles"] = handles, handles
        symmetric = [symheap.array(start, space="device") for start, _ in arrays.values()]
        launch = launch or kernel.load(symmetric)
        symheap.barrier_all()
        launch(*symmetric)
        symheap.synchronize()
        symheap.barrier_all()
        for (name, (_, end)), got in zip(arrays.items(), symmetric, strict=True):
            where = f"{name} of {case.name} on PE {me}"
            np.testing.assert_array_equal(got.to_numpy().astype("float64"), end, where)
    print("checked", case.name, flush=True)
