"""From a backward pass to a clipped sum: sites, records, routes, passes and the probe."""
