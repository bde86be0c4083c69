"""Tools for finding out why a compiled program is slow or wrong: reports, profiles, watchpoints and checks."""
