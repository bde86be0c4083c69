"""What all targets share at run time: plans, the abstract program, observers, the disk cache and collectives."""
