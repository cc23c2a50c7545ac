"""Auction mechanisms as plain values: pricing rules, billing bases and reserves."""

from rtbsim.auction.billing import BILLING_BASES, BillingBasis, get_billing_basis
from rtbsim.auction.pricing import PRICING_RULES, PricingRule, get_pricing_rule
from rtbsim.auction.rules import AuctionRules

__all__ = [
    "BILLING_BASES",
    "PRICING_RULES",
    "AuctionRules",
    "BillingBasis",
    "PricingRule",
    "get_billing_basis",
    "get_pricing_rule",
]
