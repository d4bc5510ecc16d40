"""Others' files and frames, each as one kind of table."""
