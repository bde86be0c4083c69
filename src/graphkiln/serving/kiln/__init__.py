"""The `.kiln` file format, which holds a model for inference."""
