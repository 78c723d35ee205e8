"""Token file layouts. Each format has its writer beside its reader."""
