"""Column blocks: the copy of the rows that analyses read."""
