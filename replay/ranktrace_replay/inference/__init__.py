"""Working out from the record what an operator, or the code between two, does where nobody has declared it."""
