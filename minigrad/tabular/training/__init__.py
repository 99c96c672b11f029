"""Training and evaluation of table models. Loading a model and predicting import nothing from this package."""
