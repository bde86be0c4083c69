"""Makes the gradient of a log-softmax reuse the forward pass. It runs before composites are expanded."""

from graphkiln.ir import Graph, Node, ops
from graphkiln.ir.library.activations import softmax
from graphkiln.ir.library.losses import label_gradients
from graphkiln.ir.ops.reductions import REDUCE
from graphkiln.ir.ops.regions import ITEM, is_composite


def _reduced_axis(node: Node, name: str) -> int | None:
    """For a composite of this name that works along one axis, that axis."""
    if not is_composite(node, name):
        return None
    axis: int = next(inner.attrs["axes"][0] for inner in node.attrs["body"].nodes if inner.op is REDUCE)
    return axis


def _total(grad: Node, axis: int) -> Node:
    """The gradient of a negative log-likelihood has one term in each row, so its sum takes no pass over the classes."""
    if grad.op is not ITEM or not is_composite(grad.inputs[0], "negative_log_likelihood_backward") or axis != 1:
        return ops.reduce("add", grad, [axis], keep_axes=True)
    loss_grad, labels, weights = grad.inputs[0].inputs
    return label_gradients(loss_grad, labels, weights, grad.inputs[0].attrs["settings"][-1])


def share_softmax_with_gradient(graph: Graph) -> Graph:
    """The gradient of a log-softmax reuses its exponentials, so a cross-entropy takes only one for each score."""

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is not ITEM or (axis := _reduced_axis(inputs[0], "log_softmax_backward")) is None:
            return None
        grad, result = inputs[0].inputs
        if result.op is not ITEM or _reduced_axis(result.inputs[0], "log_softmax") != axis:
            return None
        return grad - softmax(result.inputs[0].inputs[0], axis) * _total(grad, axis)

    return graph.rewritten(rewrite)
