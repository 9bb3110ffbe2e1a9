"""Writing the files from which a container image of a project is built."""
