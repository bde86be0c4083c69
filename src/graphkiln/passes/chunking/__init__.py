"""Computes huge intermediates one chunk of rows at a time."""
