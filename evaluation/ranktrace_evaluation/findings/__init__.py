"""What is broken, with no judgments: `ranktrace diagnose`.

`sample` reads a pipeline's searches. `faults` asks whether each operator does its job, and `changes` whether it behaves
as it did before. `diagnose` puts them together.
"""
