"""Captures the user's loss function with Dynamo, and traces its backward pass."""
