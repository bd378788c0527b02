"""What a slot does with a run that it has claimed."""
