from fastdp.integrations.opacus.unsupported import unsupported

make_functional = unsupported(
    "make_functional",
    "It serves to fill p.grad_sample, which fastdp does not read. Call loss.backward() instead",
)
