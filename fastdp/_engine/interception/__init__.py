"""Puts sites into models that use their weights outside DP layers."""
