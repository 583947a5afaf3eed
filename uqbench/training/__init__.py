"""Builds, trains and stores networks."""
