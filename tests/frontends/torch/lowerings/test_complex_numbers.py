"""Complex tensors and Fourier transforms."""

import pytest
import torch
from against_eager import assert_matches_eager, both_routes, kilned, randn

import graphkiln
from graphkiln.ir import DType, Tensor, ops
from graphkiln.ir.library.linalg.padding import unpadded_shape

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def complex_leaf(*shape):
    return torch.randn(shape, dtype=torch.complex64, requires_grad=True)


@both_routes
def test_arithmetic(route):
    def arithmetic(z, w, x):
        products = z * w.conj() - 2j * x, (z @ w.mT.conj()).sum(-1), z / w + x, (z * 0.1).exp() ** 2
        return *products, z.abs() * w.angle(), torch.polar(x.exp(), x).imag, torch.where(x > 0, z, 1.5)

    def inputs(rows):
        return complex_leaf(rows, 5), complex_leaf(5, rows).detach().t().requires_grad_(), randn(5)

    assert_matches_eager(arithmetic, inputs, route, sizes=[3, 4], backward=True, **CLOSE)


@both_routes
def test_views_and_writes(route):
    def write(z, x):
        z[1:, -1].mul_(1j)
        z.real.t()[0] += 1
        torch.view_as_complex(x).diagonal().zero_()
        return z.permute(-1, 0)[::2], torch.view_as_real(z * 2), torch.cat([z, z.real], -1), z.split(2, -1)[1] + 1

    assert_matches_eager(write, lambda: (complex_leaf(3, 4).detach(), torch.randn(3, 3, 2)), route)


def test_an_op_with_no_rule_is_one_host_call():
    def solve(a, b):
        return torch.linalg.cholesky(a @ a.mH + 3 * torch.eye(3)).conj().sqrt() * b

    fallbacks = ["aten.linalg_cholesky_ex.default", "aten._linalg_check_errors.default", "aten.sqrt.default"]
    assert_matches_eager(solve, lambda: (complex_leaf(3, 3).detach(), torch.randn(3)), fallbacks=fallbacks, **CLOSE)


@pytest.mark.parametrize("length", [1, 67, 257 * 2])
def test_transforms(length):
    def transforms(x, z):
        return torch.fft.rfft(x, norm="ortho"), torch.fft.ifft(z, dim=0), torch.fft.irfft(z, length, 0)

    assert_matches_eager(transforms, lambda: (torch.randn(3, length), complex_leaf(length, 2).detach()), **CLOSE)


def test_padding_is_not_transformed():
    def padded(z):
        spectrum = z.new_zeros(40, 33)
        spectrum[3:5, 1:3], spectrum[-2:, :2] = z, z * 2
        return torch.fft.irfft2(spectrum + spectrum), torch.fft.fft(spectrum.t()[1:], dim=0), torch.fft.ifft(z, 100)

    assert_matches_eager(padded, lambda: (complex_leaf(2, 2),), backward=True, **CLOSE)
    corner = ops.pad(ops.parameter("x", Tensor(DType.F32, (2, 3))), [1, 0], [5, 7])
    assert unpadded_shape(ops.narrow(ops.transpose(corner + corner, [1, 0]), 1, 1, 6)) == (3, 2)


def test_the_error_of_a_long_transform_is_near_eagers():
    x = torch.randn(2, 3 * 2**15, dtype=torch.complex64)
    ours, eager = (f(x) - torch.fft.fft(x.cdouble()) for f in (kilned(lambda x: torch.fft.fft(x)), torch.fft.fft))
    assert ours.norm() < 4 * eager.norm()


def test_a_symbolic_length_is_generated_while_it_is_short():
    def filtered(x):
        return torch.fft.irfft(torch.fft.rfft(x) * 2, x.shape[-1])

    parts = assert_matches_eager(filtered, lambda n: (randn(2, n),), sizes=[20, 36], backward=True, **CLOSE)
    assert len(parts.executables) == 1
    fallbacks = ["aten._fft_r2c.default", "aten._fft_c2r.default"]
    assert_matches_eager(filtered, lambda n: (randn(2, n),), sizes=[20, 3000], fallbacks=fallbacks, **CLOSE)


@both_routes
def test_a_spectral_convolution(route):
    def layer(x, weight):
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros_like(spectrum)
        kept[:, :, -3:, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -3:, :3], weight)
        return torch.fft.irfft2(kept, x.shape[-2:])

    assert_matches_eager(layer, lambda: (randn(2, 4, 8, 9), complex_leaf(4, 4, 3, 3)), route, backward=True, **CLOSE)


def test_an_exported_spectrogram():
    def spectrogram(x):
        return torch.stft(x, 80, 20, window=torch.linspace(0, 3, 80).sin(), return_complex=True).abs()

    session = graphkiln.export(spectrogram, torch.randn(2, 300), ({1: torch.export.Dim.AUTO},))
    x = torch.randn(2, 777)
    torch.testing.assert_close(session(x), spectrogram(x), **CLOSE)
    assert not graphkiln.explain(session).fallbacks
    with pytest.raises(graphkiln.Unsupported, match="view_as_real"):
        graphkiln.export(lambda x: torch.fft.fft(x), x)


def test_a_complex_weight_trains_in_one_program():
    def loss(weight, x):
        return torch.fft.irfft(torch.fft.rfft(x) * weight.conj()).square().sum()

    ours, x = complex_leaf(5), torch.randn(3, 8)
    eager = ours.detach().clone().requires_grad_()
    step = graphkiln.train_step(loss, torch.optim.SGD([ours], lr=0.01, momentum=0.9), strict=True)
    optimizer = torch.optim.SGD([eager], lr=0.01, momentum=0.9)
    for _ in range(3):
        step(ours, x)
        optimizer.zero_grad()
        loss(eager, x).backward()
        optimizer.step()
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("decompose", [torch.linalg.eig, torch.linalg.eigh, torch.linalg.svd, torch.svd])
def test_a_loss_that_depends_on_the_phase_of_vectors_raises_as_in_eager(decompose):
    def loss(z):
        return decompose(z * 2)[-1].sum().imag

    for function in loss, torch.compile(loss, backend="graphkiln"):
        with pytest.raises(RuntimeError, match="phi"):
            function(complex_leaf(3, 3)).backward()
    weight = torch.randn(3, 3, 2, requires_grad=True)
    step = graphkiln.train_step(lambda: loss(torch.view_as_complex(weight)), torch.optim.SGD([weight]))
    with pytest.raises(RuntimeError, match="phi"):
        step()


@pytest.mark.parametrize("make", [torch.complex, torch.polar])
def test_parts_of_different_precisions_raise_as_in_eager(make):
    with pytest.raises(RuntimeError, match="Expected object of scalar type Float"):
        kilned(lambda x, y: make(x, y), strict=False)(randn(3), randn(3).double())
