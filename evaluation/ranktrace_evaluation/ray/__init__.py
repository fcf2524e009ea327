"""Running one function over partitions on Ray. Nothing imports Ray until an address is given."""
