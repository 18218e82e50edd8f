"""`make surface`: add what is new to surface.txt. It never takes a line out."""

import sys

import surface

now, before = surface.of_the_code(), surface.recorded()
surface.FILE.write_text("".join(f"{line}\n" for line in sorted(now | before)))
for line in sorted(now - before):
    print(f"+ {line}")
if before - now:
    sys.exit(surface.broken(before - now))
