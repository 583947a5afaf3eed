"""Utilities that are independent of images and models: errors, files, the cache, workers and progress."""
