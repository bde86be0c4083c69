"""Rewrites for graphs whose weights never change."""
