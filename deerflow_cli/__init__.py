"""The `deerflow` command."""

from deerflow_cli.name_clash import exit_if_environment_is_shared

# Here, since every other module of this package imports `deerflow`, and may get a project's.
exit_if_environment_is_shared()
