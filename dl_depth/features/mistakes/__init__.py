"""Finds the mistakes that run: rules on the trace suspect them, and a real run decides wherever that is cheap."""
