"""Development tools: the lab, the GPU simulator and code generation."""
