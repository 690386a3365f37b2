"""A model's own Python environment, and what a model requires of the one that it runs in."""
