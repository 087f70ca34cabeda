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

if "cute" in names:
    cute = names["cute"]
    counter = cute.runtime.make_fake_compact_tensor(names["cutlass"].Int32, (1,))
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_90a --keep-ptx --dump-dir {folder}"
        ptx = cute.compile(names["launch"], counter, options=options).__ptx__
else:
    from numba.cuda import types

    kernel, kinds = names["scale_and_sum"].py_func, (types.float32[::1],) * 2
    ptx, _ = names["cuda"].compile(kernel, kinds, device=False, abi="numba", cc=(9, 0))
assert ".entry" in ptx and ".sys" in ptx
print("compiled")
