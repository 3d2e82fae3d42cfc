"""cluster-score, the default method for quantiles."""
