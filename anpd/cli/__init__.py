"""The `anpd` command."""
