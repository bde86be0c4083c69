"""Runs compiled plans."""
