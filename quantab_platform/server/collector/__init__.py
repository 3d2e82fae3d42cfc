"""The routes that take in events and exposures."""
