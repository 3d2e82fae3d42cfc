"""From an experiment's definition and data to stored results."""
