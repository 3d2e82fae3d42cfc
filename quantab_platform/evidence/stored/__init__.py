"""Evidence from the store's column blocks."""
