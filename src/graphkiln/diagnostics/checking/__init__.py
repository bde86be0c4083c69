"""`graphkiln.check`: tells rounding from a fault, and finds the pass or kernel that is at fault."""
