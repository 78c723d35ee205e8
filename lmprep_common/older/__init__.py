"""All that is known of the outputs of earlier releases. Only older_rules.py, one folder up, imports this folder.

`manifests.py` lets such an output open. If its command is repeated, `todays_terms.py` lets the two jobs be compared.
If they differ, `advice.py` names the key that keeps the output. If not, `checks.py` makes sure that today's rules
give the same bytes, with one file for each kind of output that they may not.
"""
