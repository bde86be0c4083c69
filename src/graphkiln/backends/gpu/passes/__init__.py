"""Kernel selection, fusion and buffer lifetimes for a GPU."""
