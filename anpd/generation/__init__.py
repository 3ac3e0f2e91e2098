"""The hook into `generate`, and the decoding loop. Nothing here knows which drafter runs."""
