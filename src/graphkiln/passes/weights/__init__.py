"""Passes for inference, where the weights are constants."""
