"""The Kubernetes side of gpu-dra."""

__version__ = "0.1.0"
