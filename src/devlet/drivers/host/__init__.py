"""Any device of the host, by config alone."""
