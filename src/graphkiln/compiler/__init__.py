"""The driver, its stages, and building and linking a plan."""
