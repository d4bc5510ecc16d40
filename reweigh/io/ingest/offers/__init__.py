"""Which actions each round had on offer, and their features."""
