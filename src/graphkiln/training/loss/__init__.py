"""How a step captures its loss function."""
