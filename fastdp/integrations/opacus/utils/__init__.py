"""Opacus's utilities."""
