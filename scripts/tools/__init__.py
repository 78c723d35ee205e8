"""The parts of inspect_tokens.py, export_tokens.py and report_tokens.py."""
