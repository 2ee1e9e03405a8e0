"""MetaX cards, whole and as sGPU quotas."""
