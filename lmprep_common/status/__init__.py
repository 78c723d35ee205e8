"""Tells the state of jobs from their folders. What it reads is written by run/status_records.py."""
