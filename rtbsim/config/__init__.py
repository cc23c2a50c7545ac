"""The descriptions of bidders, exchanges and markets, and their validation."""
