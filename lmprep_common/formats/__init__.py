"""Token file layouts. Each format is a class that owns its dtype, names, writer, reader and trainer line."""
