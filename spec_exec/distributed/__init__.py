"""MPI launch and collectives. Only the ranks import mpi4py; the program that uses them never does."""
