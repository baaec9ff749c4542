"""Benchmarks, and the model shapes that they share with the tests. `python3 run.py benchmark` runs them."""
