"""`train_step`: the forward pass, the backward pass and the optimizer's update as one compiled program.

Imports run one way: `api`, `distributed`, `steps`, `loss`, `optimizers`.
"""
