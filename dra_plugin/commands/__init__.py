"""The read-only commands for operators and tenants: list, doctor, explain and compare."""
