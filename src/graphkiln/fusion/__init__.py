"""Kernel fusion: partitions a graph into kernels, and schedules them.

`roots` picks the values to compute only once, and `candidates` inlines the others into them. `clusters` merges
candidates into kernels, `tile_groups` tiles chains of kernels together, `schedule` orders those groups, and `kernels`
builds the fused graph.
"""
