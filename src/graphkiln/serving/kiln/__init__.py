"""Models for inference, whichever frontend they came from, and the `.kiln` file that holds one."""
