"""Rewrites that lay operands out for the CPU's microkernels."""
