"""A trace as plain data: records, differences and the file format. Imports no torch."""
