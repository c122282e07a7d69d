"""Reports on runs and sweeps."""
