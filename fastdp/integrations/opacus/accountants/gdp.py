from fastdp.integrations.opacus.unsupported import unsupported

GaussianAccountant = unsupported("GaussianAccountant", "It can understate ε: use PRVAccountant")
