"""Finished tokens: opening, choosing among, exporting, verifying and showing them."""
