"""Adapters for other inference engines. `import anpd` loads none of them."""
