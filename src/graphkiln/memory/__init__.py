"""Orders kernels and gives every buffer an offset in one arena."""
