"""Generative UI: a project's React components, bundled for a browser."""
