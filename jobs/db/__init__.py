"""Connections and transactions, and everything that differs between databases."""
