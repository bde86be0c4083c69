"""The typed SSA graph that every stage reads and writes."""
