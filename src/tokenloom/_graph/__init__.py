"""The ops that a model is made of, and the weights that they take."""
