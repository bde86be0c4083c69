"""Private state of modules, parameters and optimizers. Each reader is a native function, so steady calls may use it."""

import functools
import logging
import operator

import torch
from torch.nn.modules import module as all_modules

from graphkiln.compat.dynamo import GLOBAL_HOOKS
from graphkiln.compat.patches import patch_point
from graphkiln.compat.probes import getter, probe, require

# An optimizer's attribute. A learning-rate scheduler warns if it steps before that is set.
HAS_STEPPED = "_opt_called"
MODULE_TABLES = "_parameters", "_buffers", "_modules"
patch_logging = patch_point(logging.Logger, "handle")


def _reader(example: object, *names: str) -> "operator.attrgetter[tuple[object, ...]]":
    for name in names:
        require(example, name)
    return operator.attrgetter(*names)


with probe():
    buffers_of = getter(torch.nn.Module(), "_buffers")
    non_persistent_buffers_of = getter(torch.nn.Module(), "_non_persistent_buffers_set")
with probe():
    global_module_hooks = functools.partial(_reader(all_modules, *GLOBAL_HOOKS), all_modules)
with probe():
    gradient_hooks_of = _reader(torch.Tensor, "_backward_hooks", "_post_accumulate_grad_hooks")
with probe():
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    GLOBAL_STEP_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
with probe():
    step_hooks_of = _reader(
        torch.optim.SGD([torch.empty(0, device="cpu")]), "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    )
with probe():
    from torch._utils import _flatten_dense_tensors as flatten_tensors
    from torch._utils import _take_tensors as tensor_buckets
    from torch._utils import _unflatten_dense_tensors as unflatten_tensors
