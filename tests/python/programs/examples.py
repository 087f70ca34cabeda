"""Compiles the kernel of an example, with no GPU. The argument is the example's path."""

import ast
import sys
import tempfile
from pathlib import Path

path = Path(sys.argv[1])
tree, names = ast.parse(path.read_text()), {"__name__": "example"}
# Run everything except the job, which is the last statement.
assert isinstance(tree.body.pop(), ast.With)
exec(compile(tree, path, "exec"), names)

if "triton" in names:
    triton = names["triton"]
    (kernel,) = (each for each in names.values() if isinstance(each, triton.JITFunction))
    kinds = {"arrived": "*i64", "weight": "*fp32", "epsilon": "fp32"}
    kinds |= dict.fromkeys(("step", "rows", "k", "n"), "i32")
    signature = {p.name: kinds.get(p.name, "*bf16") for p in kernel.params}
    constants = {p.name: names[p.name.upper()] for p in kernel.params if p.is_constexpr}
    aligned = {(p.num,): [["tt.divisibility", 16]] for p in kernel.params if not p.is_constexpr}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    ptx = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["ptx"]
    # The GEMM's inner loop is pipelined, and accesses through a peer's pointer are 16 bytes wide.
    assert "cp.async" in ptx or ("ld.global.v4" in ptx and "ld.global.b16" not in ptx)
elif "cute" in names:
    cute = names["cute"]
    counter = cute.runtime.make_fake_compact_tensor(names["cutlass"].Int32, (1,))
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_90a --keep-ptx --dump-dir {folder}"
        ptx = cute.compile(names["launch"], counter, options=options).__ptx__
else:
    from numba.cuda import types

    kernel, kinds = names["scale_and_sum"].py_func, (types.float32[::1],) * 2
    ptx, _ = names["cuda"].compile(kernel, kinds, device=False, abi="numba", cc=(9, 0))
assert ".entry" in ptx and (".sys" in ptx or "triton" in names)
print("compiled")
