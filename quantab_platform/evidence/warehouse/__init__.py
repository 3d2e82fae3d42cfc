"""Experiments whose events stay in a warehouse, where they are reduced by SQL."""
