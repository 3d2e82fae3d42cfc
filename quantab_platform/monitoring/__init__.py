"""Scheduled jobs, guardrail states and alerts."""
