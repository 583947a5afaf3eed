"""A model and its cases at a new site: reading both, testing for drift, and adapting the model."""
