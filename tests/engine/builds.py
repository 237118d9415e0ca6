"""Compiles the Triton kernel for real GPUs, with none present, and fails if a build is unfit for its GPU.

python -m tests.engine.builds [--all]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cfgcache.attention.layout import SPAN_FIELDS
from cfgcache.attention.quantised import row_words
from cfgcache.attention.triton import kernel, launch

# The target, its limits, and its tensor-core instruction.
GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), launch.GPU(163 * 1024, 108), "mma.sync"),
    "sm_89": (GPUTarget("cuda", 89, 32), launch.GPU(99 * 1024, 128), "mma.sync"),
    "sm_90": (GPUTarget("cuda", 90, 32), launch.GPU(227 * 1024, 132), "wgmma.mma_async"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), launch.GPU(64 * 1024, 304), "v_mfma"),
}
TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.int32: "i32"}


class Shape(NamedTuple):
    head_dim: int
    queries: int = 4096
    sharing: int = 1
    fresh: bool = True
    prefix: bool = False
    bias: bool = False
    causal: bool = False
    window: int = 0
    page_size: int = 0
    bits: int = 0
    dtype: torch.dtype = torch.bfloat16


DECODE = Shape(128, queries=1, sharing=4, fresh=False, prefix=True, causal=True)
MAIN = {  # these must not spill on sm_90
    "joint, 128": Shape(128),
    "prefix, 96": Shape(96, prefix=True),
    "cross with bias, 112": Shape(112, fresh=False, prefix=True, bias=True),
    "prefix, 96, 8 bits": Shape(96, prefix=True, bits=8),
    "paged decode, 128": DECODE._replace(page_size=16),
    "paged decode, 128, 4 bits": DECODE._replace(page_size=16, bits=4),
}
MORE = {
    "window, 256": Shape(256, sharing=2, causal=True, window=512, dtype=torch.float16),
    "cross, 40": Shape(40, fresh=False, prefix=True, dtype=torch.float16),
    "cross, 72": Shape(72, fresh=False, prefix=True),
    "prefill, 64": DECODE._replace(head_dim=64, queries=1000, sharing=3),
    "prefill, 128, 4 bits": DECODE._replace(queries=1000, bits=4),
    "decode, 256": DECODE._replace(head_dim=256),
    "float32, 128": Shape(128, dtype=torch.float32),
    "float32, 256": Shape(256, dtype=torch.float32),
}
QUICK = {
    "sm_80": ["joint, 128"],
    "sm_89": ["joint, 128", "window, 256"],
    "sm_90": list(MAIN),
    "gfx942": ["joint, 128", "paged decode, 128, 4 bits"],
}


def problem(shape: Shape) -> launch.Problem:
    def empty(*size: int, dtype: torch.dtype = shape.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="meta")

    dim, kv = shape.head_dim, empty(8192, 8, shape.head_dim)
    held = empty(8192, 8, row_words(dim, shape.bits), dtype=torch.int32) if shape.bits else kv
    return launch.Problem(
        empty(2 * shape.queries, 8 * shape.sharing, dim),
        *[kv if shape.fresh else None] * 2,
        *[held if shape.prefix else None] * 2,
        empty(8192, dtype=torch.float32) if shape.bias else None,
        empty(2, len(SPAN_FIELDS), dtype=torch.int32),
        empty(2, 256, dtype=torch.int32) if shape.page_size else None,
        *(dim, shape.queries, 4096, shape.page_size, shape.bits, shape.causal, shape.window, 0.1),
    )


def compile_for(target: GPUTarget, function: Any, named: dict[str, Any], **options: int) -> Any:
    """Specialised as a launch would be: tensors are 16-byte aligned, and no int argument is specialised."""
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(function.params):
        name, value = parameter.name, named[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[name], hints[index,] = f"*{TYPES[value.dtype]}", [["tt.divisibility", 16]]
        else:
            assert isinstance(value, float) or parameter.do_not_specialize, name
            signature[name] = "fp32" if isinstance(value, float) else "i32"
    return triton.compile(ASTSource(function, signature, constants, hints), target, options)


def registers_and_spills(build: Any) -> tuple[int, int]:
    """For each thread; spills in bytes."""
    if "amdgcn" in build.asm:
        text, patterns = build.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(build.asm["cubin"])
            cubin.flush()
            text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    registers, spills = (int(re.findall(pattern, text)[0]) for pattern in patterns)
    return registers, spills


def examine(gpu_name: str, name: str) -> list[str]:
    """Prints a row, and returns the build's faults."""
    (target, gpu, instruction), shape = GPUS[gpu_name], (MAIN | MORE)[name]
    case = problem(shape)
    tiles, splits, out = (
        next(launch.fitting_tiles(case, gpu)),
        launch.split_count(case, gpu),
        torch.empty_like(case.q),
    )
    parts, stats = launch.buffers(out, splits)
    _, named = launch.arguments(case, tiles, splits, parts, stats)
    build = compile_for(target, kernel.attention, named, num_warps=tiles.warps, num_stages=tiles.stages)
    if stats is not None:
        compile_for(target, kernel.combine, launch.combine_arguments(case, parts, stats, out))
    if tiles.rows < 64 and gpu_name == "sm_90":
        instruction = "mma.sync"  # wgmma takes 64 rows at a time
    has_cores = instruction in build.asm.get("ptx", build.asm.get("amdgcn"))
    shared, (registers, spills) = build.metadata.shared, registers_and_spills(build)
    cells = gpu_name, name, f"{tiles.rows} x {tiles.keys}", instruction * has_cores, shared // 1024, registers, spills
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    faults = {
        "has no tensor-core instruction": not has_cores and shape.dtype != torch.float32,
        "needs too much shared memory": shared > gpu.shared_bytes,
        "spills registers": spills and gpu_name == "sm_90" and name in MAIN,
    }
    return [f"{name} on {gpu_name} {fault}" for fault, found in faults.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every shape on every GPU")
    table = {gpu: list(MAIN | MORE) for gpu in GPUS} if parser.parse_args().all else QUICK
    print("| GPU | Shape | Tile | Tensor cores | Shared KiB | Registers | Spilled bytes |\n|" + "---|" * 7)
    faults = [fault for gpu, names in table.items() for name in names for fault in examine(gpu, name)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
