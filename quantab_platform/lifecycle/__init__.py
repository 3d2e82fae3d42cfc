"""Export, erasure, retention, backup and repair."""
