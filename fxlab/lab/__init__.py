"""`explore`, and the lab that it returns."""
