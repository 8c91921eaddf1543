"""A report as a document: its headline figures, tables and charts."""
