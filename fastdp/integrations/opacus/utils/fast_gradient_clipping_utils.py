from fastdp.integrations.opacus.unsupported import unsupported

DPLossFastGradientClipping = unsupported(
    "DPLossFastGradientClipping", "make_private(grad_sample_mode='ghost') returns the criterion"
)
