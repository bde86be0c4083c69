"""Training on several ranks: what a process group adds to a step, and tables that are split over ranks."""
