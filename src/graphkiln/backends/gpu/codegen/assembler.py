"""Triton text to a function for its interpreter, or to machine code. Neither needs a GPU or a C compiler."""

import base64
import hashlib
import json
import linecache
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from graphkiln.backends.gpu.codegen import intrinsics
from graphkiln.backends.gpu.device import Gpu

TRITON_VERSION: str = triton.__version__
_TENSOR_MEMORY_COLUMNS = 512  # of a Blackwell multiprocessor
_language = threading.Lock()  # The interpreter patches `triton.language` for all threads while it runs.
Launch = dict[str, Any]  # as `launch_text` describes it


def _entry(launch: Launch, decorator: Callable[..., Any], lib: ModuleType) -> Any:
    text = launch["text"]
    filename = f"<graphkiln {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename  # Triton reads the source.
    namespace = {"__name__": "graphkiln_kernels", "tl": tl, "lib": lib, "jit": decorator}
    exec(compile(text, filename, "exec"), namespace)
    return namespace[launch["entry"]]


def interpreted(launch: Launch) -> Callable[..., None]:
    """A function of the number of blocks, the table as a tensor, the launch's integers and whether to index widely."""
    from triton.runtime.interpreter import InterpretedFunction

    from graphkiln.backends.gpu.codegen import emulation

    # Called plainly, the inner functions run under the entry's patches and do not each apply their own.
    function = InterpretedFunction(_entry(launch, lambda plain: plain, emulation))

    def run(blocks: int, table: Any, numbers: Sequence[int], wide: bool) -> None:
        with _language:
            function[blocks,](table, *numbers, tl.int64 if wide else tl.int32)

    return run


def triton_kernel(launch: Launch, gpu: Gpu) -> Any:
    function = _entry(launch, JITFunction, intrinsics)
    signature = {**dict.fromkeys(function.arg_names, "i32"), "table": "*i64", "INDEX": "constexpr"}
    source = ASTSource(function, signature, {"INDEX": tl.int64 if launch["wide"] else tl.int32})
    # A fused multiply-add would make `x * s - max(x * s)` positive, and flushing loses subnormal results.
    options = {"num_warps": launch["warps"], "enable_fp_fusion": False, "enable_reflect_ftz": False}
    target = GPUTarget("cuda", gpu.capability, 32)
    options["maxnreg"] = launch["registers"]
    for options["num_stages"] in range(launch["stages"], 0, -1):
        kernel = triton.compile(source, target, options)
        if kernel.metadata.shared <= gpu.shared_bytes:
            break
    if not launch["registers"] and stack_bytes(
        kernel
    ):  # Left to itself, the assembler spills a little to fit more blocks.
        options["maxnreg"] = min(255, 2048 // launch["warps"])
        return triton.compile(source, target, options)
    return kernel


def stack_bytes(kernel: Any) -> int:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))


def compiled(launch: Launch, gpu: Gpu) -> Launch:
    """Adds the machine code, and what one block of it takes."""
    kernel = triton_kernel(launch, gpu)
    needs = kernel.metadata
    memory = {"shared": needs.shared, "tensor_memory": needs.tmem_size or 0, "scratch": needs.global_scratch_size}
    return {**launch, "code": base64.b64encode(kernel.asm["cubin"]).decode(), **memory}


def fits(launch: Launch, gpu: Gpu) -> bool:
    """Triton compiles a kernel that asks for more than the card has, and only its launch would fail."""
    return bool(
        launch.get("shared", 0) <= gpu.shared_bytes and launch.get("tensor_memory", 0) <= _TENSOR_MEMORY_COLUMNS
    )


def assemble_all(texts: Sequence[str], gpu: Gpu, threads: int) -> list[bytes]:
    """Each object is its launch as JSON."""

    def assemble(text: str) -> bytes:
        launch = json.loads(text)
        return json.dumps(compiled(launch, gpu) if "text" in launch else launch).encode()

    with _language, ThreadPoolExecutor(threads, "graphkiln-assembler") as executor:
        return list(executor.map(assemble, texts))
