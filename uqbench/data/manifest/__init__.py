"""Reads the user's files and tables into a manifest, which accounts for every file, row and column."""
