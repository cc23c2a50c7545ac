"""The model suite: pCTR models as bidders, in worlds that can tell them apart."""
