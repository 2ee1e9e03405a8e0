"""MPS control daemons: the supervisor that owns them, and the client through which the plugin asks it."""
