"""Each target's own passes, cost model, code generator and executor."""
