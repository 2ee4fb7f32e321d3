"""Finds which sample owns each row of a site's output."""
