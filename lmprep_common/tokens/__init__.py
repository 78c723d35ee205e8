"""Finding and opening finished tokens."""
