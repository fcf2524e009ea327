"""`ranktrace demo`: a synthetic wiki, a search pipeline with two flaws, and the tour that finds them."""
