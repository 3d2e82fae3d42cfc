"""Scheduled jobs: when each is due, who runs it, and what it does."""
