"""The commands that work on models and on the cache. Each takes its parsed options."""
