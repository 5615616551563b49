"""The checkout's chores, which the Makefile runs. They are not installed with the package."""
