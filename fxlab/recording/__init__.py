"""`record`, and one file for each thing in torch that it observes."""
