"""Prints a graph as text, for dumps and debugging."""

from graphkiln.ir.graph import Graph, reachable
from graphkiln.ir.ops.control import regions_of


def printable(text: str) -> str:
    """A name in a model must not steer the terminal, or start a line of its own."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def to_text(graph: Graph, sources: bool = True, name: str = "main") -> str:
    """Each region is printed once, after the graph that first uses it."""
    graphs = reachable([graph], lambda outer: (region for node in outer.nodes for region in regions_of(node)))
    region_names = {region: f"region{number}" if number else name for number, region in enumerate(graphs)}
    lines = []
    for current in graphs:
        names = {node: f"%{number}" for number, node in enumerate(current.nodes)}
        lines.append(f"graph {region_names[current]}({', '.join(map(names.__getitem__, current.parameters))}):")
        for node in current.nodes:
            arguments = [names[operand] for operand in node.inputs]
            for key, value in node.attrs.items():
                if key in ("body", "regions"):
                    arguments.append(f"{key}={'|'.join(region_names[region] for region in regions_of(node))}")
                elif key not in ("shape", "dtype", "type", "settings"):
                    arguments.append(f"{key}={value!r}")
            comment = f"  # {printable(node.source)}" if sources and node.source else ""
            lines.append(f"  {names[node]}: {node.type} = {node.op.name}({', '.join(arguments)}){comment}")
        after = f" after {', '.join(names[effect] for effect in current.effects)}" if current.effects else ""
        lines.append(f"  return {', '.join(names[output] for output in current.outputs)}{after}")
    return "\n".join(lines)
