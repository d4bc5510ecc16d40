"""The default method. docs/method.md states it, and `_tally` follows that page step by step."""
