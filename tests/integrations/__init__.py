"""A package, so that its conftest does not take the name of the main one, by which torch.compile finds that."""
