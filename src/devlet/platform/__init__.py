"""Small pieces of Linux and asyncio that several layers need."""
