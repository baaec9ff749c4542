"""`python -m jaxloss`."""

from jaxloss.mfu.cli import main

if __name__ == "__main__":
    main()
