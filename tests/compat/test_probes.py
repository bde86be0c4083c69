"""A private name that PyTorch drops or changes gives a clear error where it is needed, or a safe fallback."""

import ast
import importlib
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys
import types

import pytest
import torch

from graphkiln import compat
from graphkiln.compat import dynamo, operators
from graphkiln.compat.patches import patch_point
from graphkiln.compat.probes import NEWEST_TESTED, OLDEST_TESTED, IncompatibleTorchError, getter, require_in_source

MODULES = [module.name for module in pkgutil.iter_modules(compat.__path__)]


def imported_again(name):
    spec = importlib.util.find_spec(f"graphkiln.compat.{name}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def probed_imports(name):
    """Each (owner, private name, plain name), but for submodules, which Python would find in `sys.modules`."""
    tree = ast.parse(inspect.getsource(importlib.import_module(f"graphkiln.compat.{name}")))
    for block in (node for node in tree.body if isinstance(node, ast.With)):
        for statement in block.body:
            if isinstance(statement, ast.ImportFrom):
                owner = importlib.import_module(statement.module)
                for alias in statement.names:
                    if not inspect.ismodule(getattr(owner, alias.name)):
                        yield owner, alias.name, alias.asname or alias.name


@pytest.mark.parametrize("name", MODULES)
def test_every_probe_passes_on_this_release(name):
    failures = vars(importlib.import_module(f"graphkiln.compat.{name}")).get("__getattr__")
    assert not getattr(failures, "differences", None)


def test_no_optional_op_is_missing_from_this_release():
    names = "cond_op", "scan_op", "map_impl", "while_loop_op", "while_loop_stack_output_op", "with_effects", "print_op"
    assert all(isinstance(getattr(operators, name), torch._ops.HigherOrderOperator) for name in names)
    assert dynamo.FUSED_MULTIPLY_ADD


@pytest.mark.parametrize("name", ["dispatch", "dynamo", "operators", "pytrees", "tensors"])
def test_each_removed_import_is_named_when_it_is_read(name, monkeypatch):
    imports = list(probed_imports(name))
    assert imports
    for owner, private, plain in imports:
        with monkeypatch.context() as changes:
            changes.delattr(owner, private)
            module = imported_again(name)
        with pytest.raises(IncompatibleTorchError, match=private):
            getattr(module, plain)


def test_the_error_gives_the_versions_and_spares_the_other_names(monkeypatch):
    monkeypatch.delattr(torch._C, "_get_nnpack_enabled")
    monkeypatch.delattr(torch._C, "_get_sdp_priority_order")
    settings = imported_again("settings")
    message = rf"PyTorch {re.escape(torch.__version__)}, where torch\._C\._get_nnpack_enabled is missing"
    with pytest.raises(IncompatibleTorchError, match=rf"{message}.* {OLDEST_TESTED} to {NEWEST_TESTED}"):
        settings.is_nnpack_enabled()
    with pytest.raises(IncompatibleTorchError, match="_get_sdp_priority_order is missing"):
        settings.attention_priority_order()
    assert settings.deterministic_algorithms() is False
    assert not hasattr(settings, "no_such_name")


def test_a_helper_goes_with_the_names_that_it_uses(monkeypatch):
    monkeypatch.delattr("torch._dynamo.guards.DeletedGuardManagerWrapper")
    cache = imported_again("dynamo_cache")
    with pytest.raises(IncompatibleTorchError, match="DeletedGuardManagerWrapper"):
        cache.evict_code((lambda: None).__code__)
    assert cache.context_of(len) is None


def test_a_changed_signature_is_an_error(monkeypatch):
    monkeypatch.setattr("torch._dynamo.side_effects.SideEffects.store_attr", lambda self, name, item, value: None)
    with pytest.raises(IncompatibleTorchError, match=r"does not take \(item, name\)"):
        imported_again("dynamo").patch_attribute_store(print)


def test_renamed_attributes_and_functions_are_errors():
    with pytest.raises(IncompatibleTorchError, match=r"Tensor\._renamed is missing"):
        getter(torch.Tensor, "_renamed")
    with pytest.raises(IncompatibleTorchError, match=r"eval_frame\.renamed_wrapper is missing"):
        require_in_source(torch._dynamo.eval_frame, "renamed_wrapper")
    with pytest.raises(IncompatibleTorchError, match="renamed is missing"):
        patch_point(types.ModuleType("module"), "renamed")(print).__enter__()


WITHOUT_SOME_NAMES = """
import pytest, torch, torch._export.non_strict_utils
del torch._C._get_sdp_priority_order, torch.export.dynamic_shapes._tree_map_with_path
import graphkiln
x = torch.arange(4.0)
assert torch.compile(lambda x: x + 1, backend="graphkiln", options={"strict": True})(x).equal(x + 1)
with pytest.raises(RuntimeError, match="graphkiln does not work with PyTorch.*_tree_map_with_path"):
    graphkiln.export(torch.nn.ReLU(), (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
"""


def test_only_the_features_that_need_a_missing_name_are_lost():
    subprocess.run([sys.executable, "-c", WITHOUT_SOME_NAMES], check=True)
