"""Gets a pod working again when its device comes back as another node, or does not come back.

`stale_nodes` finds the running containers whose device nodes are dead, `restarts` restarts them, and `evictions`
deletes the pods of a device that stays faulty. `rejected_pods` deletes the pods that a reboot leaves failed. All but
the first run only if the config asks for them.
"""
