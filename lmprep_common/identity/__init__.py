"""When two jobs are the same job. Nothing here writes a file."""
