"""What happens to a batch of documents on its way to tokens."""
