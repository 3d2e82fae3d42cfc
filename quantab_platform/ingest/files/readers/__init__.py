"""A reader for each file format. All of them leave the same table of text in the workspace."""
