"""A project's graphs: importing them, and building one for a run or a read."""
