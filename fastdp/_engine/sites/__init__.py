"""The autograd functions that stand where a weight meets sample data."""
