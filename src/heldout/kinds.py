"""The classes that a kind in another package is made of. None imports torch."""

from heldout.specs.blocks import BlockSettings as BlockSettings
from heldout.specs.depths import DepthSettings as DepthSettings
from heldout.specs.feed_forwards import FeedForwardSettings as FeedForwardSettings
from heldout.specs.front_ends import FrontEndSettings as FrontEndSettings
from heldout.specs.measures import Measure as Measure
from heldout.specs.metrics import Metric as Metric
from heldout.specs.mixers import MixerSettings as MixerSettings
from heldout.specs.optimizers import OptimizerSettings as OptimizerSettings
from heldout.specs.parts import Architecture as Architecture
from heldout.specs.parts import PlainPart as PlainPart
from heldout.specs.positions import PositionSettings as PositionSettings
from heldout.statistics.base import DecisionRule as DecisionRule
from heldout.statistics.base import Statistic as Statistic
from heldout.study.decisions.base import Gate as Gate
from heldout.tasks.base import Task as Task
from heldout.tasks.examples import Examples as Examples
from heldout.tasks.generated import Generated as Generated
