"""How a kernel is compiled, cached on disk and run on threads."""
