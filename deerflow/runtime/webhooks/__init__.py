"""Telling a URL that a run has ended."""
