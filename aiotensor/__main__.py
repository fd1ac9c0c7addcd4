"""`python -m aiotensor`."""

from aiotensor.cli import main

if __name__ == "__main__":
    main()
