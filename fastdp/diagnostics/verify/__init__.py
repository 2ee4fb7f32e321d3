"""`fastdp.verify`: the comparison with a loop, and the search for coupled samples."""
