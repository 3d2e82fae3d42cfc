"""How much of a user's past an analysis reads."""

# Variance reduction uses the fortnight before each user's entry, so retention has to keep it.
HISTORY_DAYS = 14
# Exposures are often logged a moment late, so the events just before one may already be treated.
GAP_US = 30 * 60_000_000
HISTORY_US = HISTORY_DAYS * 86_400_000_000
