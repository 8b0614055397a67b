"""What a live trace keeps beside its records, so that a miss or a wrong result can be looked into later."""
