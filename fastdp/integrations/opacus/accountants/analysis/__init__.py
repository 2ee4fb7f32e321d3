"""Opacus's formulas for ε."""
