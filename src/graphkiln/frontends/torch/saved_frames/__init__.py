"""Keeps the frames that Dynamo has compiled in the disk cache, so that a later process need not trace them.

Dynamo's guards compare addresses, and leave out whatever cannot change within one process, such as a method's code.
Here each guard becomes an expression (`conditions.py`), whose value is described without addresses (`fingerprints.py`).
A process that finds the same descriptions binds the guards to its own objects (`guards.py`), and runs Dynamo's bytecode
(`frames.py`). A frame with anything that has no such description is not saved.
"""
