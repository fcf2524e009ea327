"""What became of each document in a search, and which operator answers for it."""
