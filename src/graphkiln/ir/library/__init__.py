"""Composite functions of primitives that every frontend shares."""
