"""Linear algebra that is built from contractions."""
