"""`python -m rljob`."""

from rljob.cli import main

main()
