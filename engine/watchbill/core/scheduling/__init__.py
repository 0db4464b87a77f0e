"""Dependencies, resources, budget and run status."""
