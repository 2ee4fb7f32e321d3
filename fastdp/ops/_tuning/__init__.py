"""Checks and times the backends on a GPU, and picks one for each class of shapes."""
