"""What an experiment is: its file, its catalog of names, its weights and its revisions."""
