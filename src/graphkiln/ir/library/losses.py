"""The negative log-likelihood. Classes lie along axis 1, and labels have every other axis."""

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.indexing import take
from graphkiln.ir.symbolic import Shape, at_most


def _per_class(x: Node) -> Node:
    return ops.reshape(x, (x.shape[0], 1, *x.shape[1:]))


def _chosen(labels: Node, shape: Shape, ignored: int) -> Node:
    """A comparison fuses with the softmax on either side of it, where a gather or scatter would not."""
    dtype = DType.I32 if at_most(shape[1], int(DType.I32.highest)) else DType.I64
    wanted = ops.cast(ops.select(labels.differs(ignored), labels, -1), dtype)
    return ops.cast(ops.iota(shape, 1), dtype).equals(_per_class(wanted))


def label_weights(labels: Node, class_weights: Node, ignored: int) -> Node:
    """`class_weights` is a vector, or one number for all classes."""
    weights = take(class_weights, labels, 0) if class_weights.rank else class_weights
    return ops.select(labels.differs(ignored), weights, 0)


@ops.composite
def negative_log_likelihood(log_probabilities: Node, labels: Node, weights: Node, ignored: int) -> Node:
    """One loss for each label."""
    picked = ops.select(_chosen(labels, log_probabilities.shape, ignored), -log_probabilities, 0)
    return ops.reduce("add", picked, [1]) * weights


def label_gradients(grad: Node, labels: Node, weights: Node, ignored: int) -> Node:
    """The gradient at each label's own class, with an axis of size one for the classes."""
    return _per_class(ops.select(labels.differs(ignored), -(grad * weights), 0))


@ops.composite
def negative_log_likelihood_backward(grad: Node, labels: Node, weights: Node, shape: Shape, ignored: int) -> Node:
    return ops.select(_chosen(labels, shape, ignored), label_gradients(grad, labels, weights, ignored), 0)
