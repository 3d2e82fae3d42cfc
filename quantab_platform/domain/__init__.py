"""Definitions of metrics, experiments and guardrails. No I/O and no clock."""
