"""What a monitor remembers, so that a restart or a second monitor is harmless."""
