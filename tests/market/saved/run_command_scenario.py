import rtbsim as rtb


def market():
    bidder = rtb.Bidder("東京 a", rtb.models.Constant(0.3))
    return rtb.Market(rtb.SyntheticTraffic(20, features=1, ctr=0.3), [bidder], report_every="12h")
