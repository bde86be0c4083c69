"""The machinery of `graphkiln.check`: reference results, error bounds and fault isolation."""
