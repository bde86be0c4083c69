"""Turns a kernel into a tile program, which a target lowers."""
