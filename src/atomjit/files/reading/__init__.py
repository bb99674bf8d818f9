"""Structure files as people have them. A file is read as it was meant, or refused with the cause."""

from atomjit.files.reading.entries import Entry, find_files, read_entries, read_structures

__all__ = ["Entry", "find_files", "read_entries", "read_structures"]
