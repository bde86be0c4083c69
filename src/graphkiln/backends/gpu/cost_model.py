"""Estimates of a kernel's time on a GPU, which choose between a generated kernel and a library's."""

from graphkiln.backends.gpu.codegen.contraction import Product
from graphkiln.backends.gpu.codegen.kernel import Schedule, main_node
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.schedules import epilogue_bytes, epilogue_cost, tile_count
from graphkiln.ir import DType, Graph, Node, Tensor
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.ops.target_ops import flops_of, narrowest_type
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.reductions import is_thin

# An H100's rates. Only their ratios matter here, and those are similar on other cards.
LAUNCH_SECONDS, BYTES_PER_SECOND, _INSTRUCTIONS_PER_SECOND = 2e-6, 2.7e12, 2.5e13
_LIBRARY_FLOPS, GENERATED_FLOPS = 6.8e14, 5.8e14


def _multiply_adds(contraction: Node) -> int:
    roles = roles_of(contraction)
    return hint_of(contraction.numel * roles.extent(roles.summed))


def suits_library(contraction: Node) -> bool:
    """A smaller product gains more from overlapping its neighbours, which only generated kernels do."""
    is_large = _multiply_adds(contraction) >= (1 << 29 if narrowest_type(contraction.inputs).is_half else 1 << 26)
    return is_large and not is_thin(roles_of(contraction))


def needs_library(contraction: Node, gpu: Gpu) -> bool:
    """Whatever its epilogue. A generated product sums in float32, and splits a long sum only through memory."""
    if contraction.dtype is DType.F64:
        return not is_thin(roles_of(contraction))
    is_long = _multiply_adds(contraction) >= (1 << 31 if narrowest_type(contraction.inputs).is_half else 1 << 28)
    return is_long and suits_library(contraction) and hint_of(contraction.numel) < 64 * 128 * gpu.multiprocessors


def prefers_library_attention(query: Node, key: Node, dtype: DType, gpu: Gpu) -> bool:
    """cuDNN's Hopper kernels pay for copying their results once heads are wide and sequences long.

    It plans each shape anew, and sums its gradients atomically.
    """
    is_long = all(isinstance(size, int) for size in query.shape) and hint_of(query.shape[2]) >= 2048
    suits_card = gpu.capability in (90, 100) and not gpu.deterministic
    return suits_card and dtype.is_half and is_long and query.shape[2:] == key.shape[2:] and query.shape[3] == 128


def kernel_seconds(body: Graph) -> float:
    """A rough time at typical sizes."""
    nbytes = sum(hint_of(x.type.nbytes) for x in (*body.parameters, *body.outputs) if isinstance(x.type, Tensor))
    main = main_node(body)
    flops = 0 if not main else 2 * _multiply_adds(main) if main.op is CONTRACT else hint_of(flops_of(main))
    return LAUNCH_SECONDS + max(nbytes / BYTES_PER_SECOND, flops / GENERATED_FLOPS)


def epilogue_seconds(product: Product) -> float:
    """As a kernel of its own, after a library's product, which can add a bias."""
    nbytes, cost, count = epilogue_bytes(product), epilogue_cost(product), hint_of(product.node.numel)
    if len(product.body.outputs) == 1 and nbytes == product.dtype.itemsize and cost <= 2:
        return 0
    moved = (nbytes + product.dtype.itemsize * (len(product.body.outputs) == 1)) / BYTES_PER_SECOND
    return LAUNCH_SECONDS + count * max(moved, cost / _INSTRUCTIONS_PER_SECOND)


def prefers_library(product: Product, schedule: Schedule, gpu: Gpu) -> bool:
    """Whether a library's product and a separate epilogue beat one generated kernel."""
    flops = 2 * _multiply_adds(product.node)
    if not product.dtype.is_half:
        return flops >= 1 << 29
    tiles = tile_count(product, schedule)
    idle = -(-tiles // gpu.multiprocessors) * gpu.multiprocessors / max(tiles, 1)
    generated = flops / GENERATED_FLOPS * idle + 0.4 * epilogue_seconds(product)
    return flops >= 1 << 32 and flops / _LIBRARY_FLOPS + epilogue_seconds(product) < generated
