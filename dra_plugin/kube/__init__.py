"""The API server: claims, slices, the Node and events."""
