"""Importers from other frameworks."""
