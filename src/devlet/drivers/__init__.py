"""The built-in drivers. They use devlet's public API only."""
