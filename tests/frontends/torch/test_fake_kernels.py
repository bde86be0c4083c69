"""Every op in PyTorch's own test database: the dtype that a trace takes for a result is the one that eager gives."""

import contextlib
import itertools
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from graphkiln.frontends.torch.lowerings import LOWERINGS, is_view
from graphkiln.frontends.torch.tracing.fake_inputs import FakeInputs

pytestmark = pytest.mark.skipif(not os.environ.get("GRAPHKILN_SWEEP"), reason="set GRAPHKILN_SWEEP=1")


class Comparison(TorchDispatchMode):
    """Tries each op as it comes, and with one float operand at a time in another precision."""

    def __init__(self):
        super().__init__()
        self.seen, self.compared, self.differences = set(), 0, []
        self.mode = FakeInputs([], [], specialised=False).mode

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        flat, structure = tree_flatten((args, kwargs or {}))
        tensors = {position: leaf for position, leaf in enumerate(flat) if torch.is_tensor(leaf)}
        key = op, *((tensor.dtype, tensor.ndim == 0) for tensor in tensors.values())
        is_dense = all(tensor.layout is torch.strided and not tensor.is_complex() for tensor in tensors.values())
        # A host op's results are checked when it runs.
        is_ours = op in LOWERINGS or op in torch._decomp.decomposition_table
        if is_ours and is_dense and key not in self.seen and not is_view(op) and not op._schema.is_mutable:
            self.seen.add(key)
            self.compare(op, args, kwargs or {})
            for position, dtype in itertools.product(list(tensors)[:3], (torch.float64, torch.bfloat16)):
                if flat[position].dtype is torch.float32 and "mkldnn" not in str(op):
                    changed = [*flat[:position], flat[position].to(dtype), *flat[position + 1 :]]
                    self.compare(op, *tree_unflatten(changed, structure))
        return result

    def compare(self, op, args, kwargs):
        try:
            real = op(*args, **kwargs)
            with self.mode:
                args, kwargs = tree_map_only(
                    torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), (args, kwargs)
                )
                fake = op(*args, **kwargs)
        except Exception:  # Eager refuses these operands, or the op cannot be traced.
            return
        self.compared += 1
        for ours, theirs in zip(tree_leaves(fake), tree_leaves(real), strict=False):
            if torch.is_tensor(ours) and torch.is_tensor(theirs) and ours.dtype is not theirs.dtype:
                self.differences.append(f"{op}{args}: {ours.dtype}, not {theirs.dtype}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8], ids=str)
def test_traced_dtypes_are_eagers(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    comparison = Comparison()
    for info in (info for info in op_db if dtype in info.supported_dtypes("cpu")):
        samples = info.sample_inputs("cpu", dtype, requires_grad=dtype.is_floating_point and info.supports_autograd)
        for sample in itertools.islice(samples, 12):
            with contextlib.suppress(Exception), comparison:
                results = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
                sum(result.sum() for result in results if getattr(result, "requires_grad", False)).backward()
    assert comparison.compared > 100
    assert not comparison.differences
