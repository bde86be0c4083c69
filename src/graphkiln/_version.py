"""The release's number. It lies below every layer, so reading it closes no import circle."""

__version__ = "0.1.0"
