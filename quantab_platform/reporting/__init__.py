"""Sentences, tables, charts and pages made from results."""
