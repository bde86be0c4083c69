"""Runs a plan as a table of tasks that native threads walk."""
