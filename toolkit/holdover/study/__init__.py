"""Running, scoring and fitting. Nothing here draws."""
