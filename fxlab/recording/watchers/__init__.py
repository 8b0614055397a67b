"""One file for each thing that a recorder observes. Each has a context manager `watching(recorder)`."""
