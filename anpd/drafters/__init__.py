"""One file for each way to draft. None knows how drafts are verified."""
