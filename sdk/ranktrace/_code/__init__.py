"""Reading the application's source into a description. None of it runs in a search's own thread."""
