"""Settings: `config.yaml` for the server, and `langgraph.json` for the project."""
