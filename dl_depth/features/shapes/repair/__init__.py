"""Lets a pass carry on after a shape mistake, as if it had been fixed."""
