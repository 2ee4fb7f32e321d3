"""The exception that fastdp raises on its own account."""


class FastDPError(RuntimeError):
    """A refusal: fastdp cannot give the exact clipped gradient, so it gives none.

    The message names the parameter or module, the cause and the way out.

    Example:
        >>> try:
        ...     fastdp.Clipper(nn.BatchNorm1d(2), max_grad_norm=1.0)
        ... except fastdp.FastDPError as error:
        ...     print(str(error)[:35])
        The model (BatchNorm1d) is refused.
    """


# For the refusals that a GAN's training loop runs into.
GAN_RECIPE = "For a GAN, docs/gans.md has the critic's step and the generator's."
