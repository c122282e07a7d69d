"""The adapter for Flower apps: strategies, screening and rehearsals."""
