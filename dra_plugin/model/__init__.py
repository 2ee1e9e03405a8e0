"""Offers, configuration, holdings and the conflict rules. Pure: no I/O and no clock."""
