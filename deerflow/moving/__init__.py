"""Moving a deployment in: its threads, runs, assistants, store and crons.

A source in `sources` offers the `records`. The other modules know no source. They write each
record, read it back, and tell the `report` what did not come.
"""
