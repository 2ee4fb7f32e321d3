"""The one exception that fastdp raises on its own account."""


class FastDPError(RuntimeError):
    """A refusal: fastdp cannot give the exact clipped gradient, so it gives none.

    The message names the parameter or module, the cause and the way out.
    """
