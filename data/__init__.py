"""Files that ship inside the package, as `holdover.data`."""
