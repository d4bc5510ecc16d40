"""From a table to a log, or to contexts."""
