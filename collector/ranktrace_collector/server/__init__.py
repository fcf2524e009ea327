"""The collector's HTTP and gRPC server."""
