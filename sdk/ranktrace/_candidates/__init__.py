"""The application's candidates and lists of them, read without changing them."""
