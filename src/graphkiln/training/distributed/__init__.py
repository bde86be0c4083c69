"""Data-parallel training, with ZeRO-style sharding of optimizer state and row-sharded embedding tables."""
