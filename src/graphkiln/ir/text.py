"""The text form, for people."""

from graphkiln.ir.graph import Graph
from graphkiln.ir.ops.control import regions_of


def to_text(graph: Graph, sources: bool = True) -> str:
    """Each region is printed once, after the graph that first uses it."""
    graphs, region_names = [graph], {graph: "main"}
    lines = []
    for current in graphs:
        names = {node: f"%{number}" for number, node in enumerate(current.nodes)}
        lines.append(f"graph {region_names[current]}({', '.join(names[each] for each in current.parameters)}):")
        for node in current.nodes:
            arguments = [names[each] for each in node.inputs]
            for name, value in node.attrs.items():
                if name in ("body", "regions"):
                    for region in regions_of(node):
                        if region not in region_names:
                            region_names[region] = f"region{len(graphs)}"
                            graphs.append(region)
                    arguments.append(f"{name}={'|'.join(region_names[each] for each in regions_of(node))}")
                elif name not in ("shape", "dtype", "type", "settings"):
                    arguments.append(f"{name}={value!r}")
            comment = f"  # {node.source}" if sources and node.source else ""
            lines.append(f"  {names[node]}: {node.type} = {node.op.name}({', '.join(arguments)}){comment}")
        after = f" after {', '.join(names[each] for each in current.effects)}" if current.effects else ""
        lines.append(f"  return {', '.join(names[each] for each in current.outputs)}{after}")
    return "\n".join(lines)
