"""The statistics that studies use, for use on your own tables."""

from rtbsim.stats.bootstrap import block_bootstrap as block_bootstrap
from rtbsim.stats.estimation import Bootstrap as Bootstrap
from rtbsim.stats.estimation import Interval as Interval
from rtbsim.stats.intervals import differences as differences
from rtbsim.stats.intervals import interval as interval
from rtbsim.stats.intervals import summarise as summarise
from rtbsim.stats.ranking import standings as standings
from rtbsim.stats.seeds import replication_seeds as replication_seeds
