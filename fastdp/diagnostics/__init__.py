"""Reports on what runs where, and tests of the kernels on the machine at hand."""
