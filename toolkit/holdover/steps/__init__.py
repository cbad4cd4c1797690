"""Skipping denoising steps."""
