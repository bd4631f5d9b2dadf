"""Readers for the files that `data=` accepts. Each reads only as much as the batches need."""
