"""The node agent: the process that `devlet run` starts on each node.

This package connects the others and decides the order in which their parts start and stop. `agent` runs one
`per_driver.supervisor` for each driver in the config. Start reading at `DriverRuntime.run` in `per_driver.runtime`.

The agent has a memory budget, so it imports a part such as DRA or the metrics only if its config or flags use it.
"""
