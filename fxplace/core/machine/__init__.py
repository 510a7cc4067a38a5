"""The machine that this process runs on: its devices, its clock, its disk and its garbage collector."""
