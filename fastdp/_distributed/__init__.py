"""Training on several ranks: collectives, DDP, FSDP2 and agreement on each step."""
