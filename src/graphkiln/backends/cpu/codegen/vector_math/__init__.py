"""Elementary functions as inline vector code for float32 and float64. See docs/reference/numerics.md."""
