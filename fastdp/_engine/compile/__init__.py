"""Sites and interception under `torch.compile`. Imported when a model is first compiled."""
