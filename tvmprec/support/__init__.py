"""What every part needs: errors, files, progress, interrupts and MPI ranks."""
