"""Empty databases on the Postgres server that POSTGRES_URL names."""

import os
import uuid
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from deerflow.persistence.database import parse_url


@contextmanager
def new_postgres_database():
    if not (url := os.environ.get("POSTGRES_URL")):
        pytest.skip("POSTGRES_URL is not set")
    name = f"test_{uuid.uuid4().hex}"
    engine = sa.create_engine(parse_url(url), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        yield sa.make_url(url).set(database=name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
