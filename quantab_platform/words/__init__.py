"""Results in plain words, for terminals, pages and alerts alike."""
