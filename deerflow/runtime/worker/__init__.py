"""Executing one attempt of a run. Nothing else streams a graph for a run."""
