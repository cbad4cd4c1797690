"""The notebooks ship inside the package, for `holdover notebooks` to copy out."""
