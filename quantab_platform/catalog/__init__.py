"""Registering and changing definitions, with the rules that protect collected data."""
