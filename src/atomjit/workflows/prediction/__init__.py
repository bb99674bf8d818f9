"""Single points for the structures in some files."""
