"""The parameter that stands for a table, and its gradient."""
