"""Several processes on one Postgres. Only a server on Postgres imports this package."""
