import subprocess
import sys

# Each thread makes a large block and frees it while all are alive, so by default each would use an arena of its own.
SCRIPT = """
import ctypes, threading
from devlet.platform.memory import limit_malloc

limit_malloc()
together = threading.Barrier(4)

def work():
    for _ in range(2):
        bytearray(2 << 20)
    together.wait()

threads = [threading.Thread(target=work) for _ in range(together.parties)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


def test_threads_get_no_arenas_of_their_own_in_which_freed_memory_would_stay():
    report = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stderr
    assert report.count("Arena ") == 1
