'''What a benchmark script is written with. A script is a module of ``benchmarks`` that declares tables:

    from benchmarks.harness import main, table
    from benchmarks.shapes import HEADS
    from benchmarks.timing import race

    @table("Value and gradient", plot=["jaxloss, ms", "optax, ms"])
    def value_and_gradient():
        """The method, which is printed above the table."""
        for model, shape in HEADS.items():
            seconds = race({"jaxloss": ..., "optax": ...})
            yield {"model": model, **{f"{name}, ms": 1e3 * time for name, time in seconds.items()}}

    if __name__ == "__main__":
        main(value_and_gradient)

A cell holds one number, a short label or ``None``. Units go in the column's name. Yield the quickest row first, since
``--smoke`` runs no other. docs/benchmarks.md gets a section for a new script, whose heading and text are yours to edit.
'''

from benchmarks.harness.tables import main, table

__all__ = ["main", "table"]
