"""Files in object stores, on web servers and on the Hub. Callers know them by their URLs without secrets.

`listing` finds them, and `file` reads one. Both go through a `Store`, of which there is one for each kind of URL.
"""
