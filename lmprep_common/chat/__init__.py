"""Conversations to ids and loss masks: records -> template -> replies -> masks, joined in step."""

Span = tuple[int, int]  # of characters; the end is not in it


class BadConversation(Exception):
    """Its arguments are a short reason, by which bad records are counted, and the details."""
