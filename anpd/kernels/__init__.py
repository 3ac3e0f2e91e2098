"""Fast operations on a few rows. Each has a torch reference that it is tested against."""
