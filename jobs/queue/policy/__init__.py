"""The retry rules. They are pure: no database and no clock. Times are milliseconds since the epoch."""
