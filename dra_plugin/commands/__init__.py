"""The commands for operators and tenants. Only grant and revoke change anything."""
