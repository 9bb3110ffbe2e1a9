"""Encryption at rest. docs/encryption.md has the design.

A master key, or a project's handlers, wrap a key for each tenant. That wraps the data key of each
of the tenant's threads, and encrypts what belongs to no thread.
"""

from deerflow.persistence.encryption.keys import Keys, key_context

__all__ = ["Keys", "key_context"]
