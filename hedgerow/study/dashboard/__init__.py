"""A live page about one run."""
