"""Erasing, expiring and moving stored data."""
