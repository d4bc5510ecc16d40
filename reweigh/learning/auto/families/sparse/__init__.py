"""The reward model for small effects: a few simple terms, each as large as its evidence."""
