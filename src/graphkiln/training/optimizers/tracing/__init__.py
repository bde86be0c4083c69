"""Makes any optimizer's own `step` a part of the program, by running it once on fake tensors and traced numbers."""
