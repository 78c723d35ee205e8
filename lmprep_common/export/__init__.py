"""Finished tokens to other finished tokens: merging, choosing, mixing and packing their documents."""
