"""Random PyTorch programs, compiled and compared with eager. Run `python -m fuzzing --help`."""
