"""Results on disk: fold artifacts, run directories and records. No module here imports torch."""
