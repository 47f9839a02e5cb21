"""Deciding which examples a query gets at evaluation time, from a score file or without one."""
