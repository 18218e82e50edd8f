"""`type: exec`: a driver that is any program, run once for each hook with JSON in and out."""
