"""What other packages need in order to use graphkiln."""
