"""`gpu-dra grant` and `gpu-dra revoke`."""
