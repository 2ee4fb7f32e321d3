"""The forms in which per-sample gradients are held, and the choice between them."""
