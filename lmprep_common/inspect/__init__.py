"""Looking at outputs: their state, summaries, checks, passages, dropped documents, recipes and the report."""
