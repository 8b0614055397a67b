"""What any program needs, written once. Imports no torch."""
