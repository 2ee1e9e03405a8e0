"""The kubelet: registration and the DRA service, over gRPC."""
