"""Reading and writing structure files."""
