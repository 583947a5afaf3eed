"""Expand a grid of arguments into runs, and execute them locally or on Slurm."""
