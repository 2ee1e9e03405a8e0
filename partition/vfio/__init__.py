"""Moves a card between its own driver and vfio-pci."""
