"""The optional cluster part: GPUClasses, the admission webhook, and the claim templates that it names."""
