"""From a file as people save it to rows for the validator."""
