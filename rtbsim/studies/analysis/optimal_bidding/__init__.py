"""The most profitable bid that the features allow."""
