"""The node's work: the ledger, prepare and release, records and CDI specs."""
