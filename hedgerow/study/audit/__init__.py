"""Measuring a defence by a search for its worst case."""
