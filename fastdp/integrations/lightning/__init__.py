"""Private training with Lightning. It needs the extra `lightning`."""

from fastdp.integrations.extras import require

require("lightning", "lightning")

from fastdp.integrations.lightning.callback import DPCallback  # noqa: E402

__all__ = ["DPCallback"]
