"""Measures this server, `langgraph dev` and Aegra over HTTP. README.md has the method."""
