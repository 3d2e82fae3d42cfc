"""The files that were loaded, and taking them back."""
