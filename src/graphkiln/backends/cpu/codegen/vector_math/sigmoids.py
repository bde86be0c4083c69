"""tanh and erf. Without AVX-512, each is one formula in `expm1`, which is accurate near zero and near saturation."""

import math

from graphkiln.backends.cpu.codegen import avx512
from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.backends.cpu.codegen.vector_math.exponentials import expm1_of_moderate
from graphkiln.backends.cpu.codegen.vector_math.piecewise import saturating
from graphkiln.backends.cpu.codegen.vector_math.polynomials import Polynomial, evaluate
from graphkiln.ir.dtypes import DType

_TANH_SATURATES = {DType.F32: 10.0, DType.F64: 20.0}
_ERF_SATURATES = {DType.F32: 4.0, DType.F64: 6.0}

# log(erfc(a)) / a + 1 from a = 0 to where erf saturates
_LOG_ERFC: Polynomial = {
    DType.F32: (
        -0.12837921,
        -0.63661623,
        -0.1028173,
        0.019332984,
        -0.00022581531,
        -0.0012340613,
        0.00037356652,
        -3.9522078e-05,
    ),
    DType.F64: (
        -0.1283791670955125,
        -0.6366197723676105,
        -0.10277260330010017,
        0.019128446963747017,
        0.00020919522371305082,
        -0.0016962104896430822,
        0.0005901466454493832,
        -2.5954709898969886e-05,
        -6.429109828031306e-05,
        2.9325336789222844e-05,
        -2.798153359242569e-06,
        -3.5624093725542616e-06,
        2.4280153546082725e-06,
        -8.526099971313049e-07,
        1.7355020003370683e-07,
        -8.15981519997001e-09,
        -7.847015141809565e-09,
        3.168371647551421e-09,
        -6.838186550721219e-10,
        9.583744570129779e-11,
        -8.75290306938785e-12,
        4.77240037909231e-13,
        -1.1844702351606861e-14,
    ),
}


def tanh(x: Register) -> Register:
    if avx512.has_tables_for(x):
        return saturating(math.tanh, x, step=19 / 64, degree=6)
    size = abs(x).at_most(_TANH_SATURATES[x.dtype])
    growth = expm1_of_moderate(size + size)
    return (growth / (growth + 2)).intrinsic("copysign", x)


def erf(x: Register) -> Register:
    if avx512.has_tables_for(x):
        return saturating(math.erf, x, step=33 / 256, degree=5)
    size = abs(x).at_most(_ERF_SATURATES[x.dtype])
    log_erfc = evaluate(_LOG_ERFC, size).fma(size, -size)
    return expm1_of_moderate(log_erfc).intrinsic("copysign", x)
