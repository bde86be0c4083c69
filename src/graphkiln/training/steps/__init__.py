"""One training step on one process: its compiled program, its fallback in pieces, and gradient accumulation."""
