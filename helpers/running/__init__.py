"""Running notebooks headlessly: the report, sweeps and the benchmark."""
