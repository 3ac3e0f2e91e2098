"""One file for each way to draft, and the models and copies of a model that some of them draft with."""
