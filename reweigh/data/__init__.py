"""Tables, offers and logs, and which rounds something has learned from."""
