"""The node agent: wiring, start and stop order, probes."""
