"""`gpu-dra doctor`: checks a node and its cluster."""
