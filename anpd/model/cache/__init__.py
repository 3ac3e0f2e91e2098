"""Cache layers that take in a whole draft, and then keep only its accepted path."""
