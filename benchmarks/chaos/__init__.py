"""Conversations that go on while processes are killed and frozen, and the database crashes."""
