"""`compare`: ranks optimizers on a table, each with its own tuned learning rate."""
