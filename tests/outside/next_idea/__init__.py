"""A package of kinds from outside heldout. With this folder on the path, it is installed."""
