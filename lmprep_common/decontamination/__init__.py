"""Drops documents that hold an evaluation item. It is loaded only by a job that sets the key `decontaminate`."""
