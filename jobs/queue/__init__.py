"""The crawler's queue: the reset and the cooldown job, and the rules for which skipped URLs they release."""
