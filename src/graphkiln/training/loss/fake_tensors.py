"""Corrects the dtypes and sizes that Dynamo infers with fake tensors while it traces a whole step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional

from graphkiln.compat.dynamo import TensorVariable, patch_torch_call
from graphkiln.compat.operators import check
from graphkiln.compat.training_dynamo import patch_new_graph, patch_tensor_method
from graphkiln.frontends.torch.aten.fx_graphs import example_of
from graphkiln.frontends.torch.tracing.eager_dtypes import give_eager_dtypes


def _new_graph(stock: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    """The loss function may read a result's dtype."""
    stock(graph, *args, **kwargs)
    give_eager_dtypes(graph.fake_mode)


def _call(stock: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A loss over `h[mask]` requires as many labels as rows. PyTorch 2.11 asks whether that holds, and cannot tell."""
    if function.value is functional.cross_entropy or function.value is functional.nll_loss:
        named = dict(zip(("input", "target"), args, strict=False)) | kwargs
        operands = [named[name].realize() for name in ("input", "target") if name in named]
        examples = [example_of(x.as_proxy().node) for x in operands if isinstance(x, TensorVariable)]
        if len(examples) == 2 and examples[0].ndim > 1 and examples[1].ndim > 0:
            rows, labels = (example.shape[0] for example in examples)
            if free_unbacked_symbols([rows, labels]):
                check(rows == labels)
    return stock(function, tx, args, kwargs)


def _method(stock: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A conversion that changes nothing gives the tensor itself, which may be a buffer that is assigned again."""
    result = stock(tensor, tx, name, args, kwargs)
    is_conversion = name == "to" and type(result) is TensorVariable
    return (
        tensor if is_conversion and example_of(result.as_proxy().node) is example_of(tensor.as_proxy().node) else result
    )


@contextmanager
def fake_results_corrected() -> Iterator[None]:
    with patch_new_graph(_new_graph), patch_torch_call(_call), patch_tensor_method(_method):
        yield
