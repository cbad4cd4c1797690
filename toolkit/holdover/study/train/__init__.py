"""Training a plan: offsets inside the frozen denoiser, for each computed step."""
