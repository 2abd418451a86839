"""What every part needs: errors, files, the cache, progress, interrupts and MPI ranks."""

import time

# `import tvmprec` comes here first. A source file that changed later may not be what is running.
IMPORTED_NS = time.time_ns()
