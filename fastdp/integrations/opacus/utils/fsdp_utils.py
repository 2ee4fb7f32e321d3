from fastdp.integrations.opacus.unsupported import unsupported

FSDP2Wrapper = unsupported(
    "FSDP2Wrapper", "Call torch's fully_shard on each block and on the model, before make_private"
)
