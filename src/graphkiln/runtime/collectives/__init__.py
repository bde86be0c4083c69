"""Runs a program's collectives through torch.distributed, overlapped with its kernels."""
