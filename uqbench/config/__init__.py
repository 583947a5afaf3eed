"""Declarations, options, the validated run configuration, and cache keys. This package is quick to import."""
