"""Detects what makes a dataset's scores unreliable: duplicates, leakage, small classes and shortcuts."""
