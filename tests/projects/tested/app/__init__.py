"""A package with the name of one of ours."""
