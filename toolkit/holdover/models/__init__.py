"""Pipelines to work on: checkpoints, the demo, and full-size architectures."""
