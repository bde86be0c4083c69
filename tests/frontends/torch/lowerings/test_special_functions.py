"""Relative accuracy over each function's whole range, zeros and tails included."""

import mpmath
import pytest
import torch
from against_eager import kilned
from torch import special


def spread(low, high):
    return torch.logspace(low, high, 60, dtype=torch.float64)


def around(*centres):
    return torch.cat([centre + sign * spread(-6, -0.3) for centre in centres for sign in (1, -1)])


def normal_quantile(p):
    with mpmath.workdps(60):
        return -mpmath.sqrt(2) * mpmath.erfinv(1 - 2 * p)


FUNCTIONS = {
    "lgamma": (torch.lgamma, lambda x: mpmath.log(abs(mpmath.gamma(x))), [spread(-30, 30), around(0, 1, 2, 8.5, -1)]),
    "digamma": (torch.digamma, mpmath.digamma, [spread(-30, -0.3), spread(0.5, 30), -spread(-9, -0.5)]),
    "erfc": (torch.erfc, mpmath.erfc, [spread(-9, 0.95), -spread(-9, 2), around(2, 4)]),
    "erfcx": (special.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [spread(-9, 5), -spread(-9, 0.9)]),
    "erfinv": (torch.erfinv, mpmath.erfinv, [spread(-30, -0.1), spread(-7, -0.1) - 1, around(0.49)]),
    "ndtri": (special.ndtri, normal_quantile, [spread(-30, -0.1), 1 - spread(-7, -0.1)]),
    "log_ndtr": (special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), [-spread(-9, 5), spread(-9, 0.3)]),
}


@pytest.mark.parametrize(("dtype", "roundings"), [(torch.float32, 1), (torch.float64, 16)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_relative_error(name, dtype, roundings):
    function, exact, ranges = FUNCTIONS[name]
    x = torch.cat(ranges).to(dtype)
    with mpmath.workdps(30):
        expected = torch.tensor([float(exact(mpmath.mpf(each))) for each in x.tolist()], dtype=torch.float64)
    actual = kilned(lambda x: function(x))(x).double()
    torch.testing.assert_close(actual, expected, rtol=roundings * torch.finfo(dtype).eps, atol=0)
