"""Runs plans on an NVIDIA GPU, or in Triton's interpreter."""
