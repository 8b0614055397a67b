"""A model with its inputs, and running it without changing either."""
