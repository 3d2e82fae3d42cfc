"""bootstrap, which resamples and shuffles whole users."""
