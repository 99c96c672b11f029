"""The entry point of `python -m minigrad`."""

from minigrad.cli import main

main()
