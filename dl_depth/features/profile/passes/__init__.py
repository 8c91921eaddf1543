"""The passes that exist only to add to a report."""
