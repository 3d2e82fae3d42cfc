"""A/A checks: a method's false-positive rate on random halves of the same users."""
