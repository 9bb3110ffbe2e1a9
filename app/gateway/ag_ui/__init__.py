"""Assistants as agents of AG-UI. It needs the extra `ag-ui`."""
