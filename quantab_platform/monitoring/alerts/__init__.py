"""Alerts: their kinds, their outbox and their delivery."""
