"""Resuming a causal text encoder after a cached prefix."""
