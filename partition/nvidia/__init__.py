"""NVIDIA cards: NVML, MIG, and the driver files that a container needs."""
