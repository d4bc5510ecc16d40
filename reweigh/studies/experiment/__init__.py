"""One run of the main job, with its parts given by name."""
