"""Local training, for a cohort of clients at once."""
