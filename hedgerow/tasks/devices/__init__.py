"""A federation whose server has a schema alone, and whose clients each have a picture folder or arrays."""
