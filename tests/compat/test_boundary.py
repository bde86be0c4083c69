"""Only `compat` touches PyTorch's private names, patches it, or compares its version."""

import ast
from pathlib import Path

import pytest

import graphkiln

ROOT = Path(graphkiln.__file__).parent
TREES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for path in sorted(ROOT.rglob("*.py"))
    if path.parent != ROOT / "compat"
}
PYTHONS_OWN = {"_replace", "_make", "_asdict", "_fields", "_getframe", "_current_frames", "_exit"}
BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "methodcaller"}
TORCH_BY_COMPAT = [
    f"graphkiln.compat.{path.stem}." for path in (ROOT / "compat").glob("*.py") if "probe" in path.read_text()
]
FROM_PROBES = {"IncompatibleTorchError", "TORCH_VERSION"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.ClassDef):
            yield from (field.target.id for field in node.body if isinstance(field, ast.AnnAssign))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


OURS = PYTHONS_OWN.union(*map(names_defined, TREES.values()))


def imports_of(tree):
    """Each (node, dotted name, the variable that it binds)."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node, alias.name, alias.asname or alias.name.partition(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node, f"{node.module}.{alias.name}", alias.asname or alias.name) for alias in node.names)


def is_forbidden_import(name):
    parts = name.split(".")
    if parts[:3] == ["graphkiln", "compat", "probes"]:
        return parts[-1] not in FROM_PROBES
    return parts[:3] == ["graphkiln", "compat", "patches"] or (parts[0] == "torch" and any(map(is_private, parts)))


def offences(tree):
    imports = list(imports_of(tree))
    yield from (node for node, name, _ in imports if is_forbidden_import(name))
    torchs = {variable for _, name, variable in imports if f"{name}.".startswith(("torch.", *TORCH_BY_COMPAT))}
    meets_torch = bool(torchs) or any("torch" in name or ".training." in name for _, name, _ in imports)

    def is_torchs(node):
        return is_torchs(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None) in torchs

    def is_foreign(name):
        parts = name.split(".") if meets_torch and isinstance(name, str) else ()
        return any(is_private(part) and part not in OURS for part in parts)

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if is_torchs(node.value):
                is_op = ast.unparse(node.value) == "torch.ops.aten"
                is_patch = not isinstance(node.ctx, ast.Load)
                if is_patch or node.attr == "__version__" or (is_private(node.attr) and not is_op):
                    yield node
            elif is_foreign(node.attr) and ast.unparse(node.value) != "aten":
                yield node
        elif isinstance(node, ast.Call) and (name := ast.unparse(node.func).rpartition(".")[2]) in BY_NAME:
            is_patch = name in ("setattr", "delattr") and node.args and is_torchs(node.args[0])
            if is_patch or any(is_foreign(getattr(argument, "value", None)) for argument in node.args):
                yield node
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("vars("):
            is_patch = not isinstance(node.ctx, ast.Load) and any(map(is_torchs, getattr(node.value, "args", ())))
            if is_patch or is_foreign(getattr(node.slice, "value", None)):
                yield node
        elif isinstance(node, ast.Compare) and "TORCH_VERSION" in ast.unparse(node):
            yield node


def test_the_rest_of_the_source_keeps_to_pytorchs_public_names():
    found = [f"{path}:{node.lineno}: {ast.unparse(node)}" for path, tree in TREES.items() for node in offences(tree)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "torch._check(True)",
        "import torch.distributed as dist; dist.distributed_c10d._world",
        "tensor._version",
        "getattr(op, '_schema')",
        "vars(function)['_boxed_call'] = True",
        "torch.Tensor.backward = print",
        "vars(torch.autograd)['grad'] = print",
        "from torch import nn; setattr(nn.Module, 'forward', print)",
        "from graphkiln.compat.patches import patched",
        "from graphkiln.compat.probes import require",
        "torch.__version__",
        "TORCH_VERSION < '2.12'",
    ],
)
def test_each_kind_of_offence_is_found(code):
    assert list(offences(ast.parse(f"import torch; {code}")))
