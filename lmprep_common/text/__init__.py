"""From text to ids: cleaning, sentence splitting and tokenizers."""
