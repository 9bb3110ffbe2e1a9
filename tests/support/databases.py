"""Empty databases on the Postgres server that POSTGRES_URL names."""

import os

import pytest

from deerflow_testing.postgres import scratch_database


def postgres_server():
    return os.environ.get("POSTGRES_URL") or pytest.skip("POSTGRES_URL is not set")


def new_postgres_database():
    return scratch_database(postgres_server())
