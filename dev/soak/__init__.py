"""Pods and faults on a real node, with sharing detected outside devlet's records. See docs/testing.md."""
