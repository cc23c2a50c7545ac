"""One bidder during a run: its budget, plan, bids and processes."""
