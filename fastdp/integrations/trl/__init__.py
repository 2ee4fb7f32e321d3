"""Private fine-tuning with TRL's trainers. It needs the extra `trl`."""

from fastdp.integrations.extras import require

require("trl", "transformers", "accelerate", "trl")

from fastdp.integrations.trl.dpo import DPDPOTrainer  # noqa: E402
from fastdp.integrations.trl.sft import DPSFTTrainer  # noqa: E402

__all__ = ["DPDPOTrainer", "DPSFTTrainer"]
