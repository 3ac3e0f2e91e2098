"""Choose how a segment of the answer may be run, prove that choice, and feed drafts to the model."""
