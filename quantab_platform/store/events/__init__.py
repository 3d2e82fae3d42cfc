"""The rows of events and exposures, their users, and the one path that writes them."""
