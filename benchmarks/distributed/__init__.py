"""Times a training step on several processes, beside DistributedDataParallel, and checks the cost model."""
