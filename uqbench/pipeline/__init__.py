"""The stages of one run, from a request to its record."""
