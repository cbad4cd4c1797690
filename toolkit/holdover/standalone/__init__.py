"""A plan as one file that runs without Holdover."""
