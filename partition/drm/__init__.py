"""Cards that need nothing but their kernel driver's DRM nodes."""
