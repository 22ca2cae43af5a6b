"""The parts of the "cold" sections, in which the table is 30 times the cache."""
