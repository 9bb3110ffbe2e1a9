# The settings of `make run`. docs/configuration.md lists every key.
project: backend/langgraph.json

server:
  host: 127.0.0.1
  port: 2024

database:
  url: sqlite:///.deerflow/threads.db
  checkpoint_channel_mode: full # or delta
  checkpoint_delta:
    snapshot_frequency: 10
