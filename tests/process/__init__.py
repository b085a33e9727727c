"""Daemons, signals, faults and terminals, with real processes."""
