"""Who holds what, and when hooks run. It knows no protocol."""
