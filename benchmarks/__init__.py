"""heldout beside fair baselines. `make bench` and `make gpu` run these."""
