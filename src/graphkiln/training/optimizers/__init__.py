"""The optimizers whose updates compile, `Lamb`, closures, and the sharding of optimizer state."""
