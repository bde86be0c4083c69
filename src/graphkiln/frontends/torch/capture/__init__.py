"""Finds where Dynamo's graph would not mean what its Python means, and corrects the trace or leaves that part eager."""
