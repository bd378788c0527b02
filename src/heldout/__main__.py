"""`python -m heldout`, which jobs use because it needs nothing on PATH."""

from heldout.cli import main

main()
