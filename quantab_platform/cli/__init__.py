"""The quantab command: parse, call Platform, render."""
