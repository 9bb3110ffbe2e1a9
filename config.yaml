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

# The model of `lead_agent` and of compaction. See docs/agent.md.
model:
  # name: gpt-5-mini # or, without base_url, a LangChain model such as anthropic:claude-sonnet-4-5
  # base_url: https://api.openai.com/v1
  # api_key: $OPENAI_API_KEY
  tool_protocol: native # or text, for a model without tool calling
  # context_tokens: 128000
  retry:
    max_retries: 2
    initial_delay_ms: 500
    max_delay_ms: 30000
    jitter: 0.2
    stream_timeout_s: 120
    keep_alive_timeout_s: 900

# Prices for a million tokens, with which usage is also given as money. See docs/usage.md.
usage:
  currency: USD
  # prices:
  #   my-model: { input: 2.50, output: 10, cached: 0.25 }
