"""Implementations of the ops: `reference` (the specification), `native` and `triton`.

Each backend package offers `KERNELS`, a table from kernel name to `Kernel`, and `why_missing`.
Kernels trust their arguments: `fastdp.ops` has checked them, and deals with empty tensors itself.
"""
