"""`gpu-dra explain`: why a pod has no GPU yet."""
