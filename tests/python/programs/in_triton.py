"""Turning a case into a kernel of Triton, which has pointers and counts in place of arrays."""

import ast
import dataclasses
import textwrap

import triton
import triton.language as tl
from languages import CONSTANTS, load
from triton.backends.compiler import GPUTarget


class ToPointers(ast.NodeTransformer):
    def __init__(self, arrays, pes):
        self.arrays, self.pes = arrays, pes

    def address(self, element):
        match element.value, ast.literal_eval(element.slice):
            case ast.Call(args=[array, pe]), (row, column):
                offset = row * self.arrays[array.id].shape[1] + column
                return f"s.ptr({array.id}, {ast.unparse(pe)}) + {offset}"
            case array, index:
                return f"{array.id} + {index}"

    def visit_Subscript(self, node):
        return ast.parse(f"tl.load({self.address(node)})").body[0].value

    def visit_Assign(self, node):
        node.value = self.visit(node.value)
        if not isinstance(target := node.targets[0], ast.Subscript):
            return node
        return ast.parse(f"tl.store({self.address(target)}, {ast.unparse(node.value)})").body[0]

    def visit_Call(self, node):
        name = node.func.attr = self.generic_visit(node).func.attr.removesuffix("_block")
        arrays = [i for i, it in enumerate(node.args) if getattr(it, "id", "") in self.arrays]
        sizes = [self.arrays[node.args[i].id].size for i in arrays]
        match name.removesuffix("_nbi").split("_"):
            case ["put" | "get" | "reduce" | "broadcast", *_]:
                last, count = 1, min(sizes[:2])
            case ["reducescatter"]:
                last, count = 1, sizes[0]
            case ["fcollect"]:
                last, count = 1, sizes[1]
            case ["alltoall"]:
                last, count = 1, sizes[1] // self.pes
            case ["alltoallv"]:
                node.args += [ast.Constant(sizes[0]), ast.Constant(sizes[2])]
                return node
            case ["wait", "until", _, *_] | ["test", _, *_]:
                last, count = 0, sizes[0]
            case ["ptr"]:
                return ast.parse(f"{ast.unparse(node)}.to(tl.int64)").body[0].value
            case _:
                return node
        node.args.insert(arrays[last] + 1, ast.Constant(count))
        return node


class Triton:
    def __init__(self, case, pes=2, warps=4, stages=3):
        arrays = {name: start for name, (start, _) in case.arrays(0, pes, 0).items()}
        body = ast.unparse(ToPointers(arrays, pes).visit(ast.parse(textwrap.dedent(case.body))))
        # Only loops are pipelined. This one runs once, which the compiler cannot know.
        loop = f"for once in tl.range(tl.num_programs(0), num_stages={stages}):\n"
        case = dataclasses.replace(case, body=loop + textwrap.indent(body, "    "))
        head = (
            "import triton\nimport triton.language as tl\nimport symheap.triton as s\n@triton.jit"
        )
        module = load(case, head)
        vars(module).update({name: tl.constexpr(int(it)) for name, it in CONSTANTS.items()})
        self.function = getattr(module, case.name)
        self.options = {"num_warps": warps, "num_stages": stages}

    def compile(self, values, target):
        types = (f"*{getattr(tl, str(value.dtype))}" for value in values)
        short = (kind.replace("uint", "u").replace("int", "i") for kind in types)
        signature = dict(zip(self.function.arg_names, short, strict=True))
        source = triton.compiler.ASTSource(self.function, signature)
        return triton.compile(source, target, self.options)

    def cubin(self, values):
        return self.compile(values, GPUTarget("cuda", 90, 32)).asm["cubin"]

    def load(self, arrays):
        kernel = self.compile(arrays, None)[1, 1, 1]
        return lambda *arrays: kernel(*(array.address for array in arrays))
