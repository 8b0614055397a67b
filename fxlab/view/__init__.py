"""Turning records into pictures. Imports the trace package only."""
