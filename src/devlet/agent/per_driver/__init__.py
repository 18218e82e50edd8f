"""What the agent runs for each driver in its config.

`supervisor` takes the driver's lock and restarts the driver after a failure. While it holds the lock it runs a
`runtime`, which starts every other part in order. Start reading at `DriverRuntime.run`.
"""
