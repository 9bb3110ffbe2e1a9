"""The routes that LangGraph's SDKs call, a module for each resource."""
