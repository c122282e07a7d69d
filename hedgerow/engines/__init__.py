"""What carries a run: calls in one process, Flower's gRPC stream, or Ray."""
