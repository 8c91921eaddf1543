"""The open model, and what turns a pass into a trace."""
