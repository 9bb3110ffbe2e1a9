"""An assistant with all its versions."""

from dataclasses import replace

from deerflow import jsonio
from deerflow.errors import ConflictError, DamagedDataError
from deerflow.maintenance.changes import write_or_rehearse
from deerflow.moving.records import SourceAssistant
from deerflow.moving.report import ASSISTANT, VERSION
from deerflow.moving.target import Target
from deerflow.persistence.assistants import Assistant, Definition, restore, with_versions
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.assistants import default_assistant_id


async def move_assistant(target: Target, offered: SourceAssistant) -> bool:
    """Return whether anything was written."""
    name = offered.current.assistant_id

    async def adapted(each: Assistant) -> Assistant:
        definition = _mirrored(each.definition)
        definition.metadata = await target.owners.of_assistant(offered.owner, name, definition)
        return replace(each, definition=definition)

    current = await adapted(offered.current)
    by_number = {each.version: each for each in await offered.read_versions()}
    at = by_number[current.version].created_at if current.version in by_number else None
    by_number[current.version] = replace(offered.current, created_at=at or current.updated_at)
    versions = [
        await adapted(replace(each, updated_at=each.created_at))
        for _, each in sorted(by_number.items(), reverse=True)
    ]

    def write(transaction: Transaction) -> bool:
        here, its_versions = with_versions(transaction, name)
        if here and not _supersedes(current, versions, here, its_versions):
            return False
        restore(transaction, current, versions)
        if jsonio.dumps(with_versions(transaction, name)) != jsonio.dumps((current, versions)):
            raise DamagedDataError(f"The copy of assistant {name} differs from the original")
        return True

    changed = await write_or_rehearse(target.database, write, dry_run=target.dry_run)
    if changed:
        target.report.imported[VERSION] += len(versions)
        if target.lacks_graph(graph_id := current.definition.graph_id):
            target.report.note(ASSISTANT, name, f"the project has no graph {graph_id}")
    return changed


def _supersedes(
    current: Assistant, versions: list[Assistant], here: Assistant, its_versions: list[Assistant]
) -> bool:
    """Raises if each side has a version of its own."""
    if _is_unedited(current, versions):
        return False
    if _is_unedited(here, its_versions):
        return True
    offered, present = ({(v.version, v.created_at) for v in x} for x in (versions, its_versions))
    if not (offered <= present or present <= offered):
        raise ConflictError(
            f"Assistant {here.assistant_id} has other versions here. To take the source's, delete "
            "the one here first."
        )
    if offered != present:
        return offered > present
    return current.updated_at >= here.updated_at and (current, versions) != (here, its_versions)


def _is_unedited(assistant: Assistant, versions: list[Assistant]) -> bool:
    """Each server makes its graphs' assistants as it starts."""
    is_own = assistant.assistant_id == default_assistant_id(assistant.definition.graph_id)
    return is_own and len(versions) == 1


def _mirrored(definition: Definition) -> Definition:
    """A run takes its settings from `context`, which older servers do not have."""
    settings = (definition.config.get("configurable") or {}) | definition.context
    config = definition.config | ({"configurable": settings} if settings else {})
    return replace(definition, config=config, context=settings)
