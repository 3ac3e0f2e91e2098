"""Defaults and limits that the command line shows. This module imports nothing, so that `anpd --help` is quick."""

BITS = (4, 6, 8)  # Weights can be rounded to these sizes.
DRAFT_BITS = ("auto", *BITS)
MOST_DRAFT_TOKENS = 1024
PARALLEL = 16  # answers under way at once
MOST_PARALLEL = 128  # The most calls that may share a pass.
PROMPT_CACHE_MEGABYTES = 2048

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARN_TOKENS = 8000
TRAINING_TOKENS, HEADS = 60_000, 3

PLAIN, NO_DRAFT, NO_CACHE = "plain", "no-draft", "no-cache"
CONTENDERS = ("lookup", "paper", NO_DRAFT, "anpd")  # `anpd bench` runs these beside plain.
CONVERSATION_TOKENS = 4000
LLAMA_DRAFTS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 10"
