"""Reports of runs and comparisons: self-contained HTML pages, figure files, and terminal summaries."""
