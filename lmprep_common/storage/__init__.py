"""Tokens and their rows on disk, in any format: arrays, their order, safe writing, and the manifest."""
