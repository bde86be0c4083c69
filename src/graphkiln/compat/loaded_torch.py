"""Private names by which code that also runs without PyTorch finds it in `sys.modules`. Nothing here imports it.

A release that lacks one still runs: graphkiln then starts its own threads, or is missing from PyTorch's profiles.
"""

NATIVE_MODULE = "torch._C"  # Its shared library links to PyTorch's OpenMP runtime.
PROFILER_MODULE, PROFILER_FLAG = "torch.autograd.profiler", "_is_profiler_enabled"
