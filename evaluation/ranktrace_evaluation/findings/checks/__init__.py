"""The checks for faults, by subject. Each takes one operator, and returns what it saw or None. `faults` lists them.

A check says `fault` only where no usual design leaves the same record, and else `notice`. Something that happens in a
share of searches is a fault only if the operator's other calls show that it is not the tail of its normal behaviour.
"""
