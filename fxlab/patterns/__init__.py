"""Fusions, one to a file: what each finds, what it becomes, and its kernel. `library` lists them."""
