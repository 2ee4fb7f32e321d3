"""Private training with Hugging Face's `Trainer`. It needs the extra `hf`."""

from fastdp.integrations.extras import require

require("hf", "transformers", "accelerate")

from fastdp.integrations.huggingface.trainer import DPSeq2SeqTrainer, DPTrainer  # noqa: E402

__all__ = ["DPSeq2SeqTrainer", "DPTrainer"]
