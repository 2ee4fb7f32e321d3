"""The code that runs on the GPU. Every module here imports Triton."""
