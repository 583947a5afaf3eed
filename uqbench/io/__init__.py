"""Readers of archives, images, arrays and tables, and downloads."""
