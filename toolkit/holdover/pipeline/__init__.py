"""Getting between a diffusers pipeline and its parts, and what is known of each model."""
