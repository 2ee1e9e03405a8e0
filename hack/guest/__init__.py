"""A QEMU guest with a real kernel and an IOMMU, in which tests call this checkout's code."""
