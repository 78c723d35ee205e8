"""Looking at outputs: summaries, checks, passages, dropped documents and the report."""
