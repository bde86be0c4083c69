"""Lowers tile programs to Triton."""
