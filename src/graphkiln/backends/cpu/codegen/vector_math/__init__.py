"""Elementary functions as inline vector code for float32 and float64. docs/numerics.md has their errors."""
