"""Mail between threads. This imports nothing, so that `deerflow chats` starts quickly."""
