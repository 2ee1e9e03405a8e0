"""What can be done to a card. Knows nothing of Kubernetes."""
