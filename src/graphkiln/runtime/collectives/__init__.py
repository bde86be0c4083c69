"""Runs collectives through torch.distributed, beside the program that needs them."""
