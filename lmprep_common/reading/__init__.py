"""From input paths to documents: inputs -> segments -> batches -> records."""
