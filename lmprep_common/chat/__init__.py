"""Conversations to ids and loss masks.

A record becomes a `Conversation` (records.py, turns.py). The chat template renders it (template.py) in the form that
it expects (dialect.py). replies.py finds the characters to train on, outline.py and arrival.py make sure that nothing
was lost, and masks.py turns characters into tokens. step.py does all this for a batch.
"""

Span = tuple[int, int]  # The start and end of some characters. The end is not among them.


class BadConversation(Exception):
    """A record that cannot be trained on as it is. Bad records are counted by `reason`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
