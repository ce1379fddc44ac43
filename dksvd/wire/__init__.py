"""What the daemon and the coordinator share of gRPC."""
