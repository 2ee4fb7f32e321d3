"""Per-sample gradients and their norms: statistics, reports and the monitor."""
