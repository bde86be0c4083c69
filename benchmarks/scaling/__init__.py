"""Step time and latency at each thread count."""
