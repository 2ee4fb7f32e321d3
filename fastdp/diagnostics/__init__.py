"""Tools that look at a user's model and training loop. Nothing that they report is private."""
