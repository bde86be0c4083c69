"""graphkiln compiles tensor programs, up to a whole training step, into fused native kernels."""
