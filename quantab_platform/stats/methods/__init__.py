"""The built-in methods. `stats.registry` finds them by name."""
