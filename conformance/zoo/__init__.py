"""Trains and exports a shrunken stock model of each architecture in transformers, and compares it with eager."""
