"""What a user may do with threads, runs, assistants and crons."""
