"""The gRPC transport: the server, the client and their credentials."""
