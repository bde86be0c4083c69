"""The tile IR, a loop-level form that both targets share, and the lowering of kernel bodies into it."""
