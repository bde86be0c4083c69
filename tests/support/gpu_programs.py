"""Compiles functions with the GPU target, and looks into the result."""

import torch

from graphkiln.frontends.torch.backend import compile_graph, compiled_parts

TRITON = {"options": {"target": "triton"}}


def kilned(function, **settings):
    return torch.compile(function, backend=compile_graph, options={"strict": True, "target": "triton"}, **settings)


def launches_of(compiled):
    programs = [part.bound.program for part in compiled_parts(compiled).executables]
    return [launch for program in programs for launch in program.launches.values()]


def routines_of(compiled):
    return [launch["call"]["routine"] for launch in launches_of(compiled) if launch["call"]]


def error_of(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


def assert_as_accurate_as_eager(function, leaves, dtype, compiled=None):
    """For the result and the gradients of `leaves`. Gives the compiled function."""

    def results(function, dtype):
        inputs = [leaf.to(dtype, copy=True).requires_grad_() for leaf in leaves]
        output = function(*inputs)
        weights = torch.arange(output.numel()).view(output.shape).sin().bfloat16().to(output.dtype)
        return output.detach(), *torch.autograd.grad(output, inputs, weights)

    leaves, compiled = [leaf.to(dtype) for leaf in leaves], compiled or kilned(function)
    found = results(compiled, dtype), results(function, dtype), results(function, torch.float64)
    for ours, theirs, exact in zip(*found, strict=True):
        assert error_of(ours, exact) < 3 * max(error_of(theirs, exact), torch.finfo(dtype).eps / 2)
    return compiled
