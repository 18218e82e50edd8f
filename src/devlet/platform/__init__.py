"""Wrappers around Linux and asyncio that several layers need: tasks, threads, files, inotify and uevents.

Nothing here knows about devices or Kubernetes.
"""
