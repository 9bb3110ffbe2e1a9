server:
  processes: 4
  drain_seconds: 30
database:
  url: $UNSET_DATABASE
  listen_url: sqlite:////nowhere/real.db
