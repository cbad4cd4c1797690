"""The bit-identical caches, and the keys and stores behind every cache."""
