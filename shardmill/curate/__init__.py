"""What decides whether a document is wanted. Only the modules in `compiled/` load numba."""
