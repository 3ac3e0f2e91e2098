"""The decoding loop and the verify step. Nothing here knows which drafter runs."""
