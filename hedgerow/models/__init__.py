"""Networks, how they are built and called, and the parts of their state."""
