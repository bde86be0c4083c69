"""Dynamo's side of the frontend.

It finds where a captured graph would not behave as its Python does, and corrects the trace or adds a graph break.
"""
