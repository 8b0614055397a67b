"""What runs a rewritten graph."""
