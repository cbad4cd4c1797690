"""Fitting a plan: its path, then its jumps."""
