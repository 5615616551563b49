"""For the `circuits` notebook: other training runs, read from a sweep's table or a folder."""
