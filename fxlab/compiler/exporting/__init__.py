"""`Lab.export`: the rewritten graph as an `ExportedProgram` that needs only torch."""
