"""Checks, before any work, that every op of a model can be imported and that its functions can be inlined."""

from collections import Counter
from collections.abc import Mapping

from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.limits import DEEPEST_NESTING, MOST_NODES
from graphkiln.frontends.onnx.lowerings import EXTENSIONS, LOWERINGS
from graphkiln.frontends.onnx.schemas import NEWEST_OPSET, has_body, schema_of
from graphkiln.frontends.onnx.source import Block, FunctionName, Operation, Source


def require_supported(source: Source) -> None:
    missing: Counter[str] = Counter()
    counts: dict[tuple[FunctionName, int], int] = {}

    def inlined_count(block: Block, opsets: Mapping[str, int], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise ModelError(f"a function calls itself, or nesting is deeper than the limit of {DEEPEST_NESTING}")
        total = len(block.operations)
        for operation in block.operations:
            inner = [attribute for attribute in operation.attributes.values() if isinstance(attribute, Block)]
            total += sum(inlined_count(subgraph, opsets, depth + 1) for subgraph in inner)
            if function := source.functions.get(name := operation.function_name):
                if (name, depth) not in counts:
                    counts[name, depth] = inlined_count(function.body, function.opsets, depth + 1)
                total += counts[name, depth]
            elif lack := _lack(operation, opsets.get(operation.domain, 0)):
                missing[lack] += 1
        return total

    if inlined_count(source.main, source.opsets, 0) > MOST_NODES:
        raise ModelError(f"with its functions inlined, the model has more nodes than the limit of {MOST_NODES:,}")
    if missing:
        listed = ", ".join(f"{name} ({count} node{'s' * (count > 1)})" for name, count in sorted(missing.items()))
        raise ModelError(f"the model uses ops that graphkiln does not support: {listed}")


def _lack(operation: Operation, opset: int) -> str | None:
    """How to name the op, if it is not supported."""
    name = repr(f"{operation.domain}.{operation.kind}".removeprefix("."))[1:-1][:80]
    if not (schema := None if operation.domain else schema_of("", operation.kind, opset)):
        if (operation.domain, operation.kind) in EXTENSIONS:
            return None
        return name if operation.domain else f"{name} in opset {opset}"
    if operation.kind not in LOWERINGS:
        return None if has_body(schema) else name
    is_read = LOWERINGS[operation.kind].since <= schema.since_version <= NEWEST_OPSET
    return None if is_read else f"{name} in opset {opset}"
