"""Whether today's rules would give a finished output of an earlier release other bytes, and which key keeps it.

Only run/older_rules.py imports this folder, and only for a manifest that `has_older_rules`. Such outputs open, verify
and export without it, so the two can be deleted together once nobody repeats or extends their commands.
"""
