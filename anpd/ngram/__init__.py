"""The adaptive n-gram table, and the growth of draft trees from it. Nothing here knows of torch."""
