"""How a step reads an optimizer, and follows its update."""
