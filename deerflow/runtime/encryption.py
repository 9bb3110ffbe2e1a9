"""The keys that the settings and a project's `encryption` give."""

from contextlib import chdir

from deerflow.config.app_config import AppConfig
from deerflow.config.project import Project
from deerflow.errors import ConfigError, describe
from deerflow.persistence.encryption import Keys
from deerflow.runtime.importing import add_import_paths, import_object


def load_keys(config: AppConfig, project: Project | None) -> Keys:
    """Import `encryption.path`. Unlike a graph it must load, or nothing is read or written."""
    if project is None or project.encryption is None:
        return Keys.of(config.encryption)
    add_import_paths(project)
    try:
        with chdir(project.working_folder):
            encryption = import_object(project, project.encryption.path)
        if encryption is None:
            raise TypeError("expected a langgraph_sdk.Encryption, not None")
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{project.file}: encryption.path: {describe(error)}") from error
    return Keys.of(config.encryption, encryption)


def require_encrypted_storage(config: AppConfig, project: Project, keys: Keys) -> None:
    """Refuse a checkpointer or a store of the project's, to which content would go in the clear."""
    own = {"checkpointer.path": project.checkpointer.path, "store.path": project.store.path}
    for key, path in own.items():
        if keys and path and not config.encryption.allow_own_storage:
            raise ConfigError(
                f"{project.file}: {key}: encryption is on, and covers only the server's own "
                "database. If that storage encrypts by itself, set encryption.allow_own_storage."
            )
