"""The CPU target: tile programs to LLVM IR with explicit vectors."""
