"""Graph rewrites. Each pass is a function from a graph to a graph."""
