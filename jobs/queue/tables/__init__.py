"""The crawler's tables, as the settings map them. We never alter them."""
